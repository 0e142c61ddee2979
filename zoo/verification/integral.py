"""The check of continuous convolutions (Wang et al., 2018), against quadrature in NumPy."""

import numpy as np
import torch

from zoo.layers import ContinuousConv
from zoo.verification.drawing import THEORY, legend, logarithmic, side_by_side
from zoo.verification.findings import Evidence, mean_of, slope_of, standard_error

_RADIUS = 0.25
_CENTRES = np.array([[0.25, 0.25], [0.25, 0.75], [0.75, 0.25], [0.75, 0.75]])
_FORMS = {"full": {}, "separable": {"separable": True}, "full, not fused": {"fused": False}}


@torch.no_grad()
def convolution() -> Evidence:
    """On n uniform points of the unit square, a window is a Monte Carlo mean over its disc.

    So its mean squared error is the integrand's variance over the disc, divided by n pi radius^2.
    """
    counts, clouds = [256, 1024, 4096, 16384], 32
    figure, (ax,) = side_by_side(1)
    findings = []
    for name, options in _FORMS.items():
        layer = ContinuousConv(2, 8, dim=2, radius=_RADIUS, **options)  # type: ignore[arg-type]
        exact, variance = _over_discs(layer)
        predicted = np.sqrt(variance.mean() / (np.array(counts) * np.pi * _RADIUS**2))
        outputs = np.array([[_on_cloud(layer, count) for count in counts] for _ in range(clouds)])
        errors = np.sqrt(np.mean((outputs - exact) ** 2, axis=(2, 3)))
        findings += [
            slope_of(f"{name}: slope", counts, errors, -0.5),
            mean_of(f"{name}: squared error / predicted", (errors / predicted).ravel() ** 2, 1),
        ]
        rms = np.sqrt(np.mean(errors**2, axis=0))
        ax.errorbar(counts, rms, standard_error(errors**2) / (2 * rms), fmt="o", ms=4, label=name)
        ax.plot(counts, predicted, label="predicted: slope -0.5", **THEORY)
    logarithmic(ax, counts, "points in the unit square", "RMS error of the output")
    legend(ax)
    caption = (
        f"A random layer with a radius of {_RADIUS}, on {clouds} random clouds a point, against "
        "polar quadrature of its kernel times a smooth function. Nothing in the lines is fitted."
    )
    return Evidence(findings, figure, caption)


def _function(y: np.ndarray) -> np.ndarray:
    return np.stack([np.sin(5 * y[..., 0] + 2 * y[..., 1]), np.cos(7 * y[..., 0] * y[..., 1])], -1)


def _on_cloud(layer: ContinuousConv, count: int) -> np.ndarray:
    pos = torch.rand(count, 2, dtype=torch.float64)
    values = torch.from_numpy(_function(pos.numpy())).float()
    return layer(values, pos, out_pos=torch.from_numpy(_CENTRES)).numpy()


def _over_discs(layer: ContinuousConv) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of g(centre - y) f(y) + bias, from the layer's bare weights."""
    weights = {name: value.double().numpy() for name, value in layer.state_dict().items()}
    nodes, masses = np.polynomial.legendre.leggauss(64)
    radii, angles = (nodes + 1) / 2, np.linspace(0, 2 * np.pi, 256, endpoint=False)
    offsets = radii[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], -1)
    first = weights["basis.0.weight"]
    basis = np.maximum(offsets @ first[:, :2].T + first[:, 2], 0)
    f, mix = _function(_CENTRES[:, None, None] - _RADIUS * offsets), weights["mix.weight"]
    if layer.separable:
        terms = (basis @ mix) * (f @ weights["pointwise.weight"].T)
    else:
        terms = (basis[..., :, None] * f[..., None, :]).reshape(*f.shape[:-1], -1) @ mix
    mean, square = ((masses * radii) @ (terms**power).mean(2) for power in (1, 2))
    return mean + weights["mix.bias"], square - mean**2
