import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from zoo.layers.points.matching import fit_rigid


def test_steps_converge_to_the_weighted_fit_of_scipy():
    points, weights = torch.randn(50, 3).double(), torch.rand(50).double()
    turn = torch.tensor(Rotation.from_rotvec([0.1, -0.2, 0.15]).as_matrix())
    targets = points @ turn.T + 0.3 + 0.05 * torch.randn(50, 3)
    moved, information = points, weights[:, None, None] * torch.eye(3)
    for _ in range(8):
        rotation, shift = fit_rigid(moved, targets - moved, information, torch.zeros(50).long())
        moved = moved @ rotation[0].T + shift
    start, end = (weights @ cloud / weights.sum() for cloud in (points, targets))
    best, _ = Rotation.align_vectors(targets - end, points - start, weights)
    assert_close(moved, torch.tensor(best.apply(points - start)) + end)


def test_each_cloud_moves_only_where_its_points_are_certain():
    points, batch = torch.randn(40, 3) * torch.tensor([1, 1, 0]), torch.arange(40) // 20
    across_the_plane = torch.diag(torch.tensor([0.0, 0, 1])).expand(40, 3, 3)
    shifts = (batch[:, None] + 1.0).expand(40, 3)
    rotation, shift = fit_rigid(points, shifts, across_the_plane, batch)
    assert_close(rotation, torch.eye(3).expand(2, 3, 3), atol=1e-3, rtol=0)
    assert_close(shift, torch.tensor([[0.0, 0, 1], [0, 0, 2]]), atol=1e-3, rtol=0)
