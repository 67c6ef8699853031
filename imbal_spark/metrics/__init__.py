"""Curves and classification metrics on NumPy arrays, with no PySpark import."""
