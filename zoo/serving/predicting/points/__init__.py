"""Predictions for point files: a class for a shape, a class for each point, and motion."""
