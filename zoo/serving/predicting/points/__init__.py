"""Predictions for point files: a class for a shape, a class for each point, and motion."""

from zoo.serving.predicting.points import motion, segmentation, shapes

__all__ = ["motion", "segmentation", "shapes"]
