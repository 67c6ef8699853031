"""Functions that fit a base learner to an in-memory feature matrix."""
