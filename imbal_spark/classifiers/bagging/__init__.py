"""Balanced bagging."""
