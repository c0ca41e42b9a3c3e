"""Classifiers, their validation, and the model file."""
