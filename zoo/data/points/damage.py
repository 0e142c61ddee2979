"""What a real scan does to a shape: missing parts, uneven density, noise and outliers.

Each function takes clouds in the unit ball, `[..., points, 3]`, and draws from torch's generator.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from zoo.errors import DataError

if TYPE_CHECKING:
    from torch_geometric.data import Data

MOST_LOST, MOST_OUTLIERS, MOST_NOISE = 0.35, 0.02, 0.015


def require_share(damage: float) -> float:
    if not 0 <= damage <= 1:
        raise DataError(f"damage is a share, from 0 to 1, and not {damage}")
    return damage


def damaged(cloud: "Data", share: float) -> "Data":
    """A loss of points, noise and outliers each befall that share of clouds, to a random extent.

    The clouds of a stack all lose the same number of points, each in its own way.
    """

    def extent(*shape: int) -> Tensor:
        return torch.rand(shape) * (torch.rand(shape) < share)

    pos = cloud["pos"]
    each = *pos.shape[:-2], 1
    if lost := int(pos.shape[-2] * MOST_LOST * extent()):
        kind = torch.rand(each)
        others = holes(pos).where(kind < 0.7, uneven(pos))
        kept = lowest(cut(pos).where(kind < 0.5, others), pos.shape[-2] - lost)
        for name in ("pos", "x"):
            if name in cloud:
                cloud[name] = cloud[name].take_along_dim(kept, -2)
    pos = cloud["pos"] + MOST_NOISE * extent(*each, 1) * torch.randn_like(cloud["pos"])
    cloud["pos"] = with_outliers(pos, MOST_OUTLIERS * extent(*each))
    return cloud


def lowest(scores: Tensor, count: int) -> Tensor:
    """The rows to keep, `[..., count, 1]`, by the scores of `cut`, `holes` or `uneven`."""
    return scores.topk(count, largest=False, sorted=False).indices[..., None]


def cut(pos: Tensor) -> Tensor:
    """Highest on one side of the shape."""
    return (pos @ normalize(torch.randn(*pos.shape[:-2], 3, 1), dim=-2))[..., 0]


def holes(pos: Tensor) -> Tensor:
    """Highest around three of its points."""
    centres = pos.take_along_dim(torch.randint(pos.shape[-2], (*pos.shape[:-2], 3, 1)), -2)
    return -torch.cdist(centres, pos).amin(-2)


def uneven(pos: Tensor) -> Tensor:
    """Random, so that the density falls by a factor of up to e^3 in a unit of length."""
    arrivals = torch.empty(pos.shape[:-1]).exponential_().log()
    return arrivals + 3 * torch.rand(*pos.shape[:-2], 1) * cut(pos)


def with_outliers(pos: Tensor, share: Tensor | float) -> Tensor:
    """That share of the points lands anywhere in the cube about the unit ball."""
    is_outlier = torch.rand(pos.shape[:-1]) < share
    return (2 * torch.rand_like(pos) - 1).where(is_outlier[..., None], pos)
