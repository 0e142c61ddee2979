"""Every fast path of a position map gives the covariance that follows from its `apply`."""

import inspect
from collections import defaultdict

import pytest
import torch
from torch import nn

import zoo
from tests.kernels import test_contract, test_function_twins, test_point_twins, written_by_hand
from tests.kernels.wide_copies import assert_wide_copies_converge, dense
from zoo.kernels.program import function_ops, maps, point_ops
from zoo.kernels.program.weight_functions import FeatureKernel
from zoo.kernels.rules.attention import Attended
from zoo.kernels.rules.graphs import Counted
from zoo.kernels.rules.linear_maps import BySample
from zoo.kernels.rules.sums import Masked
from zoo.kernels.tracing.lengths import Unchanged

NTK = test_contract.NTK


def stock(name):
    return test_contract.CASES[name]


def functions(name):
    build, inputs = test_function_twins.CASES[name]
    return lambda: build(16), inputs


def points(build):
    return build, lambda: test_point_twins.clouds(6, 4)


def pooled_blocks():
    layers = nn.Conv2d(2, 16, 3, 1, 1), nn.AvgPool2d((2, 3)), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 1))


def strided():
    layers = nn.Conv2d(2, 16, (2, 3), (2, 1), (1, 0), (1, 2)), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(96, 1))


CASES = {
    maps.Window: [stock("groups"), (strided, test_contract.images(4, 6))],
    maps.Gather: [stock("a shifted residual"), stock("masked pixels"), stock("masked mean")],
    maps.Matrix: [stock("pooling, then tanh")],
    maps.BlockMean: [(pooled_blocks, test_contract.images(4, 6))],
    maps.GlobalMean: [stock("Dropout2d")],
    maps.Normalise: [stock("GroupNorm"), stock("LayerNorm, then ReLU")],
    Masked: [stock("masked pixels"), stock("masked mean")],
    BySample: [written_by_hand.CASES["nearest neighbours"]],
    Counted: [written_by_hand.CASES["GraphConv and GINConv"]],
    Attended: [stock("transformer")],
    function_ops.Mapped: [functions("meshes"), stock("RNN, packed")],
    function_ops.Synthesis: [functions("basis after functional"), functions("convolution")],
    function_ops.MixedModes: [
        functions(name) for name in ("axial, with a decoder", "symmetric", "convolution")
    ],
    function_ops.Trace: [functions("meshes")],
    point_ops.Pooled: [points(test_point_twins.UsersNetwork)],
    point_ops.Propagated: [stock("GCN")],
    point_ops.Chosen: [points(test_point_twins.segmenter)],
    point_ops.Convolved: [points(test_point_twins.UsersNetwork)],
}


def fast_and_derived(kind, model, x, monkeypatch, rank=8):
    """Both kernels by the fast paths, and with the steps of one kind derived."""
    kernel, calls = zoo.infinite_width(model, **NTK, rank=rank, backend="plain"), []

    def derived(op, context, k):
        calls.append(context.own)
        return maps.PositionMap.__call__(op, context, k)

    def kernels():
        return torch.stack([dense(k) for k in kernel(x, dtype=torch.float64)])

    fast = kernels()
    with monkeypatch.context() as patch:
        patch.setattr(maps.MatrixMap if kind is Attended else kind, "__call__", derived)
        patch.setattr(kind, "reads_pairs", maps.PositionMap.reads_pairs)
        slow = kernels()
    assert calls
    return fast, slow


@pytest.mark.parametrize("kind", CASES)
def test_a_fast_path_equals_the_derived_covariance(kind, monkeypatch):
    for build, inputs in CASES[kind]:
        fast, derived = fast_and_derived(kind, build(), inputs(), monkeypatch)
        torch.testing.assert_close(fast, derived, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("name", ["MLP operators", "MLP functional and basis"])
def test_with_its_edges_for_landmarks_an_integrals_maps_give_its_closed_form(name, monkeypatch):
    (build, inputs), edges, side = functions(name), defaultdict(list), FeatureKernel.side

    def recorded(features, u):
        edges[features.inputs].append(u.reshape(-1, features.inputs))
        return side(features, u)

    def landmarks(features, count):
        return torch.cat(edges[features.inputs]).unique(dim=0)

    monkeypatch.setattr(FeatureKernel, "side", recorded)
    monkeypatch.setattr(FeatureKernel, "landmarks", landmarks)
    both = fast_and_derived(function_ops.Integral, build(), inputs(), monkeypatch, rank=1000)
    torch.testing.assert_close(*both, rtol=1e-5, atol=1e-7)


def test_every_map_has_a_case():
    def kinds(base):
        return {base}.union(*map(kinds, base.__subclasses__()))

    ours = {kind for kind in kinds(maps.PositionMap) if kind.__module__.startswith("zoo.")}
    # `Unchanged` meets only another side's map, through `apply`. `Separable` has no fast path.
    tested = {*CASES, function_ops.Integral, Unchanged, maps.Separable}
    assert {kind for kind in ours if not inspect.isabstract(kind)} == tested


class Differences(maps.PositionMap):
    """Has no fast path."""

    def __init__(self, orders):
        self.orders = orders

    def apply(self, values, side, step):
        differences = [values.diff(n)[..., 2 - n :] for n in self.orders]
        return torch.stack(differences, -2) / len(self.orders) ** 0.5


class Differenced(nn.Module):
    def __init__(self, *orders):
        super().__init__()
        self.orders = orders

    def forward(self, x):
        return torch.cat([x.diff(n)[..., 2 - n :] for n in self.orders], 1)


@zoo.kernel_rule(Differenced)
def differenced(call, x):
    orders = call.target.orders
    return x.through(Differences(orders), len(orders), x.shape and (x.shape[2] - 2,))


def with_differences(*orders, activation):
    layers = nn.Conv1d(2, 96, 1), Differenced(*orders), activation
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(192 * len(orders), 1))


@pytest.mark.parametrize(("orders", "activation"), [((1,), nn.ReLU()), ((0, 2), nn.Identity())])
def test_a_users_map_needs_only_apply(orders, activation):
    model = with_differences(*orders, activation=activation)
    assert_wide_copies_converge(model, torch.randn(3, 2, 4).double(), {}, copies=24)


def test_groups_are_refused_before_an_activation():
    with pytest.raises(zoo.NoTwinError, match="not Gaussian"):
        zoo.infinite_width(with_differences(0, 1, activation=nn.ReLU()))


class Divided(maps.PositionMap):
    def __init__(self, length):
        self.length = length

    def apply(self, values, side, step):
        return values.sum(-1)[..., None, None] / self.length


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(2)


@zoo.kernel_rule(Mean)
def mean(call, x):
    return x.through(Divided(x.shape and x.shape[2]), positions=())


def test_each_of_two_lengths_gets_its_own_users_map():
    def kernels(*pooling):
        model = nn.Sequential(nn.Conv1d(2, 16, 1), nn.ReLU(), *pooling, nn.Linear(16, 1))
        return zoo.infinite_width(model, **NTK)(short, long)

    short, long = torch.randn(2, 2, 3).double(), torch.randn(3, 2, 5).double()
    torch.testing.assert_close(kernels(Mean()), kernels(nn.AdaptiveAvgPool1d(1), nn.Flatten()))
