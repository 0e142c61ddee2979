"""`zoo.empirical_ntk` against the contraction of whole Jacobians."""

import copy

import pytest
import torch
from torch import nn

import zoo
from zoo.kernels.finite import empirical
from zoo.kernels.finite.contraction import products
from zoo.kernels.finite.gradients import Gradients


class Irregular(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.a, self.b = kind, nn.Linear(4, 4), nn.Linear(4, 2)
        self.free = nn.Parameter(torch.randn(4))

    def forward(self, x):
        h = self.a(x).tanh() * self.free
        if self.kind == "called twice":
            h = self.a(h)
        elif self.kind == "used outside":
            h = h @ self.a.weight
        elif self.kind == "time first":
            return self.b(torch.stack([h, h.sin()])).sum(0)
        return self.b(h)


def convnet():
    return nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(4),
        ),
        *(nn.Conv2d(4, 4, 2, groups=2), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Dropout()),
        *(nn.Flatten(), nn.Linear(4, 3)),
    )


def frozen():
    model = zoo.models.ContinuousMLP(4, 2, 5, 2, parameterization="ntk")
    model.layers[0].knots.weight.requires_grad_(False)
    model.layers[1].readout.bias.requires_grad_(False)
    return model


CASES = {
    "convolutions and norms": (lambda: convnet().eval(), (2, 5, 5)),
    "convolutions on few pixels, and on many": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 9, 3, padding=1), nn.Tanh()),
            nn.Conv2d(9, 70, (3, 2), (2, 1), (2, 1), (2, 1), padding_mode="circular"),
            *(nn.AvgPool2d(2), nn.Conv2d(70, 8, 1), nn.Flatten(), nn.Linear(32, 2)),
        ),
        (2, 7, 4),
    ),
    "a layer at each of some positions": (
        lambda: nn.Sequential(nn.Linear(30, 20), nn.Tanh(), nn.Linear(20, 1), nn.Flatten()),
        (3, 30),
    ),
    "NTK parameterization, partly frozen": (frozen, (4,)),
    "function machine": (
        lambda: zoo.models.OperatorNetwork(1, 1, width=3, depth=1, modes=2),
        (1, 3),
    ),
    "recurrent": (lambda: zoo.models.RNN((3, 2), 2, 4), (3, 2)),
    **{
        kind: (lambda kind=kind: Irregular(kind), (4,))
        for kind in ("a free parameter", "called twice", "used outside", "time first")
    },
}


def jacobian(model, x):
    model = copy.deepcopy(model).eval()
    weights, outputs = [w for w in model.parameters() if w.requires_grad], model(x).flatten(1)
    rows = (torch.autograd.grad(y, weights, retain_graph=True) for y in outputs.flatten())
    return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).unflatten(
        0, outputs.shape
    )


@pytest.mark.parametrize("numbers", [2**26, 1])
@pytest.mark.parametrize("name", CASES)
def test_it_is_the_product_of_the_jacobians(name, numbers, monkeypatch):
    monkeypatch.setattr(empirical, "_NUMBERS", numbers)
    build, shape = CASES[name]
    model, x = build().double(), torch.randn(3, *shape).double()
    block = torch.einsum("akw,blw->abkl", *[jacobian(model, x)] * 2)
    torch.testing.assert_close(zoo.empirical_ntk(model, x, block=True), block)
    mean = block.diagonal(dim1=2, dim2=3).mean(2)
    with torch.inference_mode():
        torch.testing.assert_close(zoo.empirical_ntk(model, x[:2], x), mean[:2])


@pytest.mark.parametrize(
    "name",
    [
        "NTK parameterization, partly frozen",
        "function machine",
        "convolutions on few pixels, and on many",
    ],
)
def test_our_layers_need_no_backward_pass_for_each_sample(name):
    build, shape = CASES[name]
    model = build()
    covered = {
        w for layer in Gradients(model, torch.randn(2, *shape)).layers for w in layer.parameters()
    }
    assert covered >= {weight for weight in model.parameters() if weight.requires_grad}


def test_the_model_is_left_as_it_was():
    model, x = convnet(), torch.randn(4, 2, 5, 5)
    model(x).sum().backward()
    model[2].eval()
    before, gradient = copy.deepcopy(model), model[0].weight.grad.clone()
    zoo.empirical_ntk(model, x)
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    torch.testing.assert_close(model[0].weight.grad, gradient)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]


def test_tokens_integers_and_lazy_layers():
    model, tokens = (
        nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(6, 1)),
        torch.tensor([[1, 1], [1, 4]]),
    )
    rows = jacobian(model, tokens)[:, 0]
    torch.testing.assert_close(zoo.empirical_ntk(model, tokens), rows @ rows.T)
    linear = nn.Linear(2, 1, bias=False)
    torch.testing.assert_close(zoo.empirical_ntk(linear, tokens), (tokens @ tokens.T).float())
    with pytest.raises(ValueError, match="lazy"):
        zoo.empirical_ntk(nn.LazyLinear(1), tokens)


@pytest.mark.parametrize(("positions", "outs", "ins"), [(1, 3, 4), (2, 70, 200), (40, 70, 200)])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_every_contraction_gives_the_products_of_the_formed_gradients(
    positions, outs, ins, is_symmetric
):
    def side(count):
        inputs = torch.randn(count, positions, ins).double()
        return [{0: (torch.randn(count, positions, outs).double(), inputs)} for _ in range(2)]

    left = side(70)
    right = left if is_symmetric else side(50)
    formed = [torch.cat([(f[0][0].mT @ f[0][1]).flatten(1) for f in s], 1) for s in (left, right)]
    ours = products(left, right, [{0: 2.0}], torch.float64)[0]
    torch.testing.assert_close(ours, 2 * formed[0] @ formed[1].T)
