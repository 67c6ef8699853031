"""Scoring with a fitted model, and its serialization, with no PySpark import."""
