"""Spark ML classifiers for imbalanced data."""
