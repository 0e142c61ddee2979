"""One image or cloud, as reports and predictions draw it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from zoo.data.batches import PyGData

_CAMERA = np.array([[0.82, -0.57, 0.0], [0.24, 0.35, 0.91], [-0.52, -0.74, 0.42]])
"""Right, up and towards the viewer, who looks down by 25 degrees."""


def draw_image(ax: Axes, sample: Sequence[Tensor], is_wrong: bool) -> None:
    ax.imshow(_stretched(sample[0]).movedim(0, -1).numpy(), cmap="gray_r")


def draw_cloud(ax: Any, cloud: PyGData, is_wrong: bool) -> None:
    """Pixels have their own colours. A shape is seen from above its corner, darker where near."""
    pos = cloud.pos.numpy()
    if pos.shape[1] == 2 and cloud.x is not None and cloud.x.shape[1] in (1, 3):
        colours = _stretched(cloud.x).squeeze(1).numpy()
        options = {"cmap": "gray_r"} if colours.ndim == 1 else {}
        ax.scatter(*pos.T, 6000 / len(pos), colours, "s", linewidths=0, **options)
    else:
        seen = np.pad(pos[:, :3], [(0, 0), (0, max(3 - pos.shape[1], 0))]) @ _CAMERA.T
        right, up, near = seen[seen[:, 2].argsort()].T
        palest = near.min() - 0.6 * np.ptp(near)
        shades = {"cmap": "Reds" if is_wrong else "Blues", "vmin": palest}
        ax.scatter(right, up, 90 / len(pos) ** 0.5, near, linewidths=0, **shades)
        _draw_axes(ax, pos.shape[1])
    ax.set_box_aspect(1)
    ax.set_aspect("equal", adjustable="datalim")


def _draw_axes(ax: Axes, dim: int) -> None:
    """In a corner, so that a wrong up axis or heading shows."""
    corner = np.array([0.06, 0.02])
    for name, along in zip("xyz"[:dim], _CAMERA[:2].T, strict=False):
        line = np.stack([corner, corner + 0.1 * along])
        ax.plot(*line.T, "k", linewidth=0.6, clip_on=False, transform=ax.transAxes)
        x, y = corner + 0.15 * along
        ax.text(x, y, name, ha="center", va="center", size=6, transform=ax.transAxes)


def _stretched(values: torch.Tensor) -> torch.Tensor:
    """Standardised pixels, stretched to [0, 1]."""
    values = values - values.min()
    return values / values.max().clamp(min=1e-12)
