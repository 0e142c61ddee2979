"""Soft correspondences between two scans, and the differentiable fit of a rigid motion to them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.layers.gaussian import Prior
from zoo.layers.points.blocks import linear, mean_by
from zoo.layers.points.small_matrices import inverse, rotation, solve
from zoo.layers.precision import full_precision, widened

_THINNEST = 0.05
"""A surface's least thickness, in units of the scale. It bounds the trust in any one match."""


class Match(NamedTuple):
    """In units of the scale."""

    shift: Tensor
    """To the mean of the matched points, [points, 3]."""
    information: Tensor
    """Inverse covariance of the shift: large across a surface, small along it. [points, 3, 3]."""
    features: Tensor
    """What the matched points look like beside the point itself, [points, channels]."""


class SoftMatch(nn.Module):
    """A normalised continuous convolution from the second scan onto points of the first.

    With u_ij the offset from point i to its neighbour j in the other scan, the weights are
    a_ij = softmax_j(g(u_ij) - |u_ij|^2 - |key_i - key_j|^2), where g is an MLP. The match is their
    mean offset. Their covariance says along which directions it is certain, and a second MLP says
    how far it is to be trusted at all.

    Args:
        channels: Features of a point, in either scan.
        kernel_width: Hidden units of g, and the length of a key.
        prior: Distribution of the weights.
    """

    def __init__(self, channels: int, kernel_width: int, prior: Prior) -> None:
        super().__init__()
        # Small last layers: training starts from a Gaussian window and an even trust.
        small = Prior(prior.parameterization, 0.1, 0.0)
        self.key = linear(channels, kernel_width, small)
        self.kernel = nn.Sequential(
            linear(4, kernel_width, prior, precise=True),
            nn.ReLU(),
            linear(kernel_width, 1, small),
        )
        self.compare = nn.Sequential(
            linear(channels + kernel_width + 3, channels, prior), nn.ReLU()
        )
        self.trust = linear(channels, 2, small)

    def forward(self, x: Tensor, next_x: Tensor, offsets: Tensor, neighbours: Tensor) -> Match:
        """`offsets` [points, window, 3] lead to the rows `neighbours` of `next_x`."""
        keys = widened(self.key(next_x)).index_select(0, neighbours.clamp(min=0).flatten())
        gaps = keys.unflatten(0, neighbours.shape) - self.key(x)[:, None]
        logits = (
            self.kernel(F.pad(offsets, (0, 1), value=1))[..., 0]
            - offsets.square().sum(2)
            - gaps.square().sum(2)
        )
        # Half precision is too coarse for the inverse of a thin covariance.
        with full_precision(x):
            logits = logits.to(offsets.dtype).masked_fill(neighbours < 0, -torch.inf)
            weights = logits.softmax(1)[..., None]
            shift = (weights * offsets).sum(1)
            spread = offsets - shift[:, None]
            eye = torch.eye(3, dtype=shift.dtype, device=shift.device)
            covariance = (weights * spread).mT @ spread + _THINNEST**2 * eye
            information = inverse(covariance)
            misfit = (shift[:, None] * information * shift[..., None]).sum((1, 2)).clamp(min=0)
            sharpness = information.diagonal(dim1=1, dim2=2).sum(1)
            evidence = torch.stack([misfit, shift.square().sum(1), sharpness / 100], 1).log1p()
        features = self.compare(torch.cat([x, (weights * gaps).sum(1), evidence], 1))
        trust, tolerance = self.trust(features).to(shift.dtype).unbind(1)
        # Cauchy's weight, which lets go of a match that is far off its surface.
        weight = F.softplus(trust) / (1 + misfit * F.softplus(tolerance) / 10)
        return Match(shift, weight[:, None, None] * information, features)


_DAMPING = 1e-4


def fit_rigid(
    points: Tensor, shifts: Tensor, information: Tensor, batch: Tensor, clouds: int | None = None
) -> tuple[Tensor, Tensor]:
    """One Gauss-Newton step towards the motion of each cloud that best explains the shifts.

    It minimises sum_i e_i . information_i e_i, with e_i = w x points_i + t - shifts_i. A little
    damping leaves a direction that no point constrains, such as along a plane, at rest.

    Args:
        points: [points, 3], near the origin and in units of about the cloud's size.
        shifts: Where each point should go, less where it is.
        information: Inverse covariance of each shift, [points, 3, 3].
        batch: The cloud of each point.
        clouds: Their number, which an export needs.

    Returns:
        Rotations exp(w), [clouds, 3, 3], and translations, [clouds, 3].
    """
    eye = torch.eye(6, dtype=points.dtype, device=points.device)
    jacobian = torch.cat([-_cross_matrix(points), eye[:3, :3].expand(points.shape[0], 3, 3)], 2)
    terms = jacobian.mT @ information @ torch.cat([jacobian, shifts[..., None]], 2)
    normal, right = mean_by(terms.flatten(1), batch, clouds).view(-1, 6, 7).split(6, dim=2)
    size = normal.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    step = solve(normal + (_DAMPING * size + 1e-12) * eye, right)[..., 0]
    return rotation(_cross_matrix(step[:, :3])), step[:, 3:]


def _cross_matrix(vectors: Tensor) -> Tensor:
    x, y, z = vectors.unbind(1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).view(-1, 3, 3)
