"""Describes a user's table: its profile, column roles, classes, features and resampling state."""
