"""Fitted base learners, which map a feature matrix to class probabilities."""
