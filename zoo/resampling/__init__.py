"""A hidden layer's width as a choice of quadrature, which is made after training."""

from zoo.resampling.network import STEPS, Resampling, previews, resampled

__all__ = ["STEPS", "Resampling", "previews", "resampled"]
