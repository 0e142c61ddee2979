"""Kernels under `torch.func`, and functions with a rule that are reached in any way."""

from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd.functional import hessian, jacobian
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_mean_pool

import zoo

MODELS = {
    "ours": (lambda: zoo.models.MLP(3, 1), (3,)),
    "stock": (lambda: nn.Sequential(nn.Linear(3, 32), nn.GELU(), nn.Linear(32, 1)), (3,)),
    "convolutions": (lambda: zoo.models.ConvNet((1, 2, 2), 1, depth=1), (1, 2, 2)),
}


def looped(function, xs):
    return torch.stack([function(x) for x in xs])


TRANSFORMS = {
    "grad": (lambda f, x: func.grad(f)(x), jacobian),
    "jacrev": (lambda f, x: func.jacrev(f)(x), jacobian),
    "jacfwd": (lambda f, x: func.jacfwd(f)(x), jacobian),
    "hessian": (lambda f, x: func.hessian(f)(x), hessian),
    "vmap": (lambda f, x: func.vmap(f)(x[:, None]), lambda f, x: looped(f, x[:, None])),
    "vmap of grad": (lambda f, x: func.vmap(func.grad(f))(x[:, None])[:, 0], jacobian),
    "vmap of jacfwd": (lambda f, x: func.vmap(func.jacfwd(f))(x[:, None])[:, 0], jacobian),
    "grad of vmap": (lambda f, x: func.grad(lambda x: func.vmap(f)(x[:, None]).sum())(x), jacobian),
}


@pytest.mark.parametrize(
    ("name", "transform"),
    [("ours", transform) for transform in TRANSFORMS]
    + [(name, "vmap of grad") for name in ("stock", "convolutions")]
    + [(name, "jacrev") for name in ("stock", "convolutions")],
)
def test_the_first_call_agrees_with_autograd_and_a_loop(name, transform):
    (build, shape), (transformed, plain) = MODELS[name], TRANSFORMS[transform]
    x, other = torch.randn(2, 2, *shape, dtype=torch.float64)
    kernel = zoo.infinite_width(build())

    def total(x):
        return kernel(x, other).ntk.sum() + kernel.diagonal(x).nngp.sum()

    torch.testing.assert_close(transformed(total, x), plain(total, x))


def test_a_kernel_may_be_built_under_a_transform():
    model, x = MODELS["stock"][0](), torch.randn(2, 3, dtype=torch.float64)

    def total(w_std):
        return zoo.infinite_width(model, w_std=w_std)(x).ntk.sum()

    w_std = torch.tensor(1.5, dtype=torch.float64)
    torch.testing.assert_close(func.grad(total)(w_std), jacobian(total, w_std))


class Pooled(nn.Module):
    of_class = staticmethod(global_mean_pool)

    def __init__(self, reach):
        super().__init__()
        self.first, self.last, self.reach = nn.Linear(3, 32), nn.Linear(32, 1), reach
        self.kept, self.pools = global_mean_pool, {"mean": partial(global_mean_pool)}

    def forward(self, data):
        return self.last(self.reach(self)(self.first(data.pos).relu(), data.batch))


def test_a_function_with_a_rule_is_found_however_it_is_reached():
    clouds = Batch.from_data_list([Data(pos=torch.randn(count, 3)) for count in (2, 3)])
    enclosed, code = global_mean_pool, global_mean_pool.__code__
    points = zoo.infinite_width(Pooled(lambda _: lambda h, batch: h))(clouds).ntk.dense()
    means = torch.block_diag(torch.full((1, 2), 1 / 2), torch.full((1, 3), 1 / 3)).to(points)
    for reach in (
        *(lambda m: m.kept, lambda m: m.of_class, lambda m: m.pools["mean"]),
        *(lambda _: enclosed, lambda _, default=global_mean_pool: default),
    ):
        found = zoo.infinite_width(Pooled(reach))(clouds).ntk
        torch.testing.assert_close(found.to(points), means @ points @ means.T)
    assert global_mean_pool.__code__ is code


def test_a_users_own_function_may_be_a_closure(monkeypatch):
    factor = 3

    def scaled(h, batch, *, sign=1):
        return h * sign * factor if h.sum() else h  # which no trace could go through

    monkeypatch.setitem(
        zoo.kernels.program.registry.RULES, scaled, lambda call, h, _: h.scaled(factor)
    )
    cloud = Batch.from_data_list([Data(pos=torch.randn(2, 3))])
    found, expected = (
        zoo.infinite_width(Pooled(reach))(cloud).ntk.dense()
        for reach in (lambda _: scaled, lambda _: lambda h, batch: 3 * h)
    )
    torch.testing.assert_close(found, expected)
