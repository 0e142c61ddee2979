"""Layers that replace a finite index by a continuum."""

from zoo.layers.attention import SelfAttention
from zoo.layers.compiling import compiled
from zoo.layers.continuous_hidden import ContinuousHidden
from zoo.layers.fitted import FittedLayer, fit_layers
from zoo.layers.functions import BasisLayer, FunctionalLayer, OperatorLayer
from zoo.layers.gaussian import Prior
from zoo.layers.images import GaussianBlur, Mirror, MirrorMean, PatchWhitening, PlanarConv
from zoo.layers.normalised_gaussian import NormalisedGaussian
from zoo.layers.points import ContinuousConv, find_neighbours

__all__ = [
    "BasisLayer",
    "ContinuousConv",
    "ContinuousHidden",
    "FittedLayer",
    "FunctionalLayer",
    "GaussianBlur",
    "Mirror",
    "MirrorMean",
    "NormalisedGaussian",
    "OperatorLayer",
    "PatchWhitening",
    "PlanarConv",
    "Prior",
    "SelfAttention",
    "compiled",
    "find_neighbours",
    "fit_layers",
]
