"""Stratified splits, and the comparison of strategies."""
