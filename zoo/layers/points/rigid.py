"""A differentiable, weighted fit of a rigid motion in three dimensions."""

import torch
from torch import Tensor

from zoo.layers.points.blocks import mean_by
from zoo.layers.points.small_matrices import rotation, solve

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
