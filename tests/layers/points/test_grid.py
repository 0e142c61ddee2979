import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data

from zoo.layers.points.grid import Grid
from zoo.layers.points.pyramid import Voxels
from zoo.layers.points.small_matrices import inverse_and_log_determinant
from zoo.models import PCCNSegmentation


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([1, 2, 2.5]), st.integers(1, 12))
def test_looking_up_cells_finds_what_the_tree_does(seed, dim, radius, k):
    draws = torch.Generator().manual_seed(seed)
    pos = 5e6 + 3 * torch.rand(300, dim, dtype=torch.float64, generator=draws)
    fine = Grid(pos, torch.arange(300) // 140, 0.3, 0.0, 3, clouds=3)
    coarse = Grid(fine.centroids, fine.batch, 0.7, 0.0, 3, clouds=3)
    for around in fine, coarse:
        tables = [way(around, k, 0.3 * radius) for way in (fine.looked_up, fine.windows)]
        gaps = [(fine.centroids[t] - around.centroids[:, None]).norm(dim=2) for t in tables]
        found, expected = (g.masked_fill(t < 0, -1) for g, t in zip(gaps, tables, strict=True))
        assert_close(found, expected, atol=1e-6, rtol=0)  # equally far ones may differ


@pytest.mark.parametrize("stray", [[-7.03, -5.1, -9.9], [40, 3, 2], [-1e30, 1e30, 0]])
def test_a_stray_point_changes_no_output_of_the_others(stray):
    model = PCCNSegmentation(
        0, 3, width=8, voxels=(0.2, 0.5), radius=2, point_head=True, radial=True
    )
    pos = torch.rand(200, 3)
    with_stray = model(Data(pos=torch.cat([pos, torch.tensor([stray])])))
    assert_close(with_stray[:-1], model(Data(pos=pos)), atol=1e-4, rtol=1e-4)


def test_the_point_head_tells_apart_the_points_of_one_voxel():
    data = Data(pos=0.1 * torch.rand(5, 3))
    for point_head, distinct in (False, 1), (True, 5):
        model = PCCNSegmentation(0, 3, voxels=(1,), point_head=point_head)
        assert len(model(data).unique(dim=0)) == distinct


@pytest.mark.parametrize(
    ("sizes", "period"),
    [((0.25, 0.6, 1.5, 4), 12), ((0.2, 0.4, 3.2), 3.2), ((1, 2, 3.14159), 0)],
)
def test_the_period_is_a_multiple_of_the_sizes(sizes, period):
    found = Voxels(4, ("",), sizes).period
    assert found == pytest.approx(period) if period else found % 2 == 0


def test_small_matrices_agree_with_lapack():
    factors = torch.randn(9, 3, 5)
    matrices = factors @ factors.mT
    assert_close(inverse_and_log_determinant(matrices), (matrices.inverse(), matrices.logdet()))
