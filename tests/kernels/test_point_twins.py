"""Twins of continuous convolutions, against wide random copies and a plain loop."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_mean_pool

import zoo
from tests.kernels.wide_copies import assert_wide_copies_converge, dense
from zoo import models
from zoo.kernels.gram import tiling
from zoo.layers import ContinuousConv


def clouds(*sizes):
    return Batch.from_data_list(
        [Data(x=torch.randn(n, 2).double(), pos=torch.rand(n, 3).double()) for n in sizes]
    )


class UsersNetwork(nn.Module):
    def __init__(self, width=8, **options):
        super().__init__()
        self.first = ContinuousConv(2, width, radius=0.6, hidden=width, **options)
        self.second = ContinuousConv(width, width, k=4, hidden=[width, width], activation=nn.Tanh)
        self.readout = nn.Linear(width, 1)

    def forward(self, x, pos, batch):
        h = self.second(self.first(x, pos, batch).relu(), pos, batch)
        return self.readout(global_mean_pool(h.relu(), batch))


def classifier(width=8, **options):
    options = {"norm": "plain-layer", "pooling": "mean", "points": (6, 3), "k": 4, **options}
    return models.PCCN(2, 1, width=width, blocks=(1, 0), kernel_width=width, **options)


def segmenter(width=8, point_head=True):
    options = {"voxels": (0.3, 0.6), "k": 3, "radius": 2, "point_head": point_head, "radial": True}
    return models.PCCNSegmentation(2, 1, width=width, kernel_width=width, **options)


@pytest.mark.parametrize(
    ("build", "parameterization", "sizes"),
    [
        (UsersNetwork, "standard", (9, 3, 7)),
        (classifier, "ntk", (9, 5)),
        (segmenter, "ntk", (4, 2)),
    ],
)
def test_wide_copies_converge_to_the_twin(build, parameterization, sizes):
    options = {"parameterization": parameterization, "w_std": 1.4, "b_std": 0.3}
    assert_wide_copies_converge(
        build(40), clouds(*sizes), options, copies=60 if build is UsersNetwork else 30
    )


def test_one_layer_equals_the_loop_over_pairs_of_edges():
    layer, data = ContinuousConv(2, 5, radius=0.5, scale=0.7, bias=False), clouds(5, 4)
    gram = zoo.infinite_width(layer, "ntk", w_std=1.0)(data)
    windows = [[j for j in row if j >= 0] for row in layer.windows(data.pos, data.batch).tolist()]

    def edge(i, j):
        return torch.cat([(data.pos[i] - data.pos[j]) / 0.7, torch.ones(1)]) / 2

    expected = torch.zeros(2, 9, 9).double()
    for i, p in torch.cartesian_prod(torch.arange(9), torch.arange(9)).tolist():
        for j in windows[i]:
            for q in windows[p]:
                u, v = edge(i, j), edge(p, q)
                angle = (u @ v / u.norm() / v.norm()).clamp(max=1).acos()
                theta = (torch.pi - angle) / (2 * torch.pi) * (u @ v)
                kappa = theta + u.norm() * v.norm() * angle.sin() / (2 * torch.pi)
                k = data.x[j] @ data.x[q] / 2 / len(windows[i]) / len(windows[p])
                expected[:, i, p] += k * torch.stack([kappa, kappa + theta])
    torch.testing.assert_close(torch.stack([k.dense() for k in gram]), expected)


@pytest.mark.parametrize("rank", [None, 16])
@pytest.mark.parametrize("build", [classifier, segmenter])
def test_the_kernel_is_the_same_for_any_tiling(build, rank, monkeypatch):
    data, kernel = clouds(9, 4, 12, 2, 7), zoo.infinite_width(build(), rank=rank)
    whole = dense(kernel(data).ntk)
    monkeypatch.setattr(tiling, "_SIDE_POINTS", 1)
    monkeypatch.setattr(tiling.CloudTiling, "panel", 2)
    torch.testing.assert_close(dense(kernel(data).ntk), whole)
    torch.testing.assert_close(dense(kernel(data, data.clone()).ntk), whole)
    torch.testing.assert_close(kernel.diagonal(data).ntk, whole.diagonal())
    assert torch.linalg.eigvalsh(whole)[0] > -1e-9


def test_the_low_rank_form_states_its_error_which_falls_with_the_rank():
    data, model = clouds(20, 14), classifier()
    exact, errors = zoo.infinite_width(model)(data), []
    for rank in (8, 32, 128):
        kernel = zoo.infinite_width(model, rank=rank)
        pairs = zip(kernel(data), exact, strict=True)
        errors.append(max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs))
        assert kernel.approximation_error(data) == pytest.approx(errors[-1])
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.005


def test_regression_on_points_interpolates_its_targets():
    data, y = clouds(6, 9), torch.randn(15, 2).double()
    kernel = zoo.infinite_width(ContinuousConv(2, 2, k=3))
    gp = zoo.KernelRegressor(kernel, ridge=0).fit(data, y)
    torch.testing.assert_close(gp.predict(data[1]), y[6:], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda: UsersNetwork(separable=True), "'first'.*separable"),
        (lambda: classifier(norm="batch"), "BatchNorm"),
        (lambda: classifier(pooling="max-mean"), "MaxPool"),
    ],
)
def test_forms_without_a_twin_are_refused_by_name(model, named):
    with pytest.raises(zoo.NoTwinError, match=named):
        zoo.infinite_width(model())


def test_the_diagonal_of_a_whole_scan_is_refused_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr("zoo.runtime.memory.free_bytes", lambda device: 10**8)
    kernel = zoo.infinite_width(models.PCCNSegmentation(0, 1, voxels=(1,), descriptors=False))
    with pytest.raises(MemoryError, match="diagonal of a cloud of 3,000 points"):
        kernel.diagonal(Data(pos=torch.rand(3000, 3)))


def test_a_costly_dual_counts_in_the_cost_of_clouds():
    class Smooth(UsersNetwork):
        def forward(self, x, pos, batch):
            h = nn.functional.silu(self.first(x, pos, batch))
            return self.readout(global_mean_pool(self.second(h, pos, batch).relu(), batch))

    x = clouds(40, 30)
    usual, smooth = (
        zoo.infinite_width(net().double(), "standard") for net in (UsersNetwork, Smooth)
    )
    assert smooth.cost(x).work > 1.5 * usual.cost(x).work
