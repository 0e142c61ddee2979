"""What every rule with features must give: the exact kernel at full rank, and less error with more.

A new rule adds a case to `CASES`, or to `HELD_OUT`, whose cases are held to both.
"""

import inspect
import math
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data

import zoo
from tests.kernels import test_contract, test_function_twins, test_point_twins, written_by_hand
from tests.kernels.test_contract import NTK, Net, W
from zoo.data import batches
from zoo.kernels.backends.features.rule import RULES
from zoo.kernels.feature_error import centred_error
from zoo.kernels.gram.structured import dense
from zoo.kernels.program.steps import Op
from zoo.layers import ContinuousHidden

KINDS = "nngp", "ntk"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def conv(inputs=W, **options):
    return nn.Conv2d(inputs, W, 3, **{"padding": 1} | options)


def pooled(*head):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head, nn.Linear(W, 1)


def layers(shape, build):
    """A case: a function that builds the model, and one that draws so many samples.

    They lie on a surface, as real data lie near one, so that a small rank is enough.
    """

    def draw(count):
        plane = torch.randn(2, math.prod(shape), generator=torch.Generator())
        return (torch.rand(count, 2) @ plane + plane[0].roll(1)).view(count, *shape).double()

    return lambda: nn.Sequential(*build()), draw


def functions(name):
    """A function machine, and a surface of functions. On meshes, the nodes move along it too."""
    build, inputs = test_function_twins.CASES[name]

    def draw(count):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            corners = batches.take(batches.join([inputs(), inputs()]), slice(3))
        shares = F.normalize(torch.rand(count, 3).double(), p=1)

        def mixed(x):
            return torch.tensordot(shares, x, 1)

        if isinstance(corners, dict):
            own = corners if inputs is test_function_twins.on_meshes else ["values"]
            return corners | {key: mixed(corners[key]) for key in own}
        return mixed(corners)

    return lambda: build(W), draw


FUNCTIONS = (
    *("diagonal", "axial, with a decoder", "convolution", "meshes"),
    *("functional after operator", "MLP functional and basis"),
)


def clouds(build):
    """Clouds of 3, 1 and 2 points in turn, on a curve. Some are smaller than a window."""

    def draw(count):
        batch = torch.repeat_interleave(torch.tensor([3, 1, 2]).repeat(count)[:count])
        t = torch.rand(len(batch), 1).double()
        return Data(x=torch.cat([t, t.cos()], 1), pos=torch.cat([t, t * t, -t], 1), batch=batch)

    return build, draw


HELD_OUT = {
    "MLP": layers(
        (3,),
        lambda: (
            nn.Linear(3, W),
            Residual(nn.LayerNorm(W), nn.ReLU(), nn.Linear(W, W)),
            nn.GELU(),
            nn.Linear(W, 1),
        ),
    ),
    "two convolutions with pooling": layers(
        (1, 4, 4), lambda: (conv(1), nn.ReLU(), nn.AvgPool2d(2), conv(), nn.ReLU(), *pooled())
    ),
    "strides, norms and an MLP head": layers(
        (1, 3, 3),
        lambda: (
            *(conv(1, padding_mode="reflect"), nn.GroupNorm(1, W), nn.ReLU()),
            *(conv(stride=2), nn.ReLU(), nn.GroupNorm(1, W)),
            *pooled(nn.Linear(W, W), nn.GELU()),
        ),
    ),
    "flatten": layers((1, 5, 5), lambda: (conv(1), nn.ReLU(), nn.Flatten(), nn.Linear(25 * W, 1))),
    "a norm between pooling and flatten": layers(
        (1, 4, 4),
        lambda: (
            *(conv(1), nn.ReLU(), nn.AvgPool2d((2, 4)), nn.Conv2d(W, W, 1), nn.GroupNorm(1, W)),
            *(nn.Flatten(), nn.Linear(2 * W, 1)),
        ),
    ),
    "residual stream": layers(
        (1, 2, 2), lambda: (conv(1), *(Residual(nn.ReLU(), conv()) for _ in range(3)), *pooled())
    ),
    "outputs with positions": layers(
        (1, 6), lambda: (nn.Conv1d(1, W, 3), nn.ReLU(), nn.Conv1d(W, 1, 2, dilation=2))
    ),
    "three axes": layers(
        (1, 2, 2, 3),
        lambda: (nn.Conv3d(1, W, 2), nn.ReLU(), nn.Flatten(), nn.Linear(2 * W, 1)),
    ),
    **{name: functions(name) for name in FUNCTIONS},
    "continuous convolutions and pooling": clouds(test_point_twins.UsersNetwork),
    "PCCN": clouds(partial(test_point_twins.classifier, points=(3, 2), k=2, pooled_levels=2)),
    "a U-Net with outputs at points": clouds(test_point_twins.segmenter),
    **{
        name: (written_by_hand.CASES[name][0], layers(shape, list)[1])
        for name, shape in {"a gated unit": (2,), "branch and trunk": (4,)}.items()
    },
    "constant pieces": layers((3,), lambda: [ContinuousHidden(3, 1, W, "constant")]),
    "affine pieces": layers((3,), lambda: [ContinuousHidden(3, 1, W, activation="relu")]),
}
CASES = test_contract.CASES | {
    # The tests state priors, which reach no bare matrix.
    **{name: case for name, case in written_by_hand.CASES.items() if name != "a bare matrix"},
    "no activation": (lambda: Net(lambda m, x: m.a(x), a=nn.Linear(5, W)), test_contract.vectors),
    "dropout, pooling and an activation": test_contract.after_conv(
        lambda m, h: m.second(F.avg_pool2d(m.drop(h.relu()), 2)).relu(),
        drop=nn.Dropout2d(0.4),
        second=nn.Conv2d(W, W, 1),
    ),
    **{
        name: (partial(build, W), inputs)
        for name, (build, inputs) in test_function_twins.CASES.items()
    },
    **{name: (build, lambda draw=draw: draw(3)) for name, (build, draw) in HELD_OUT.items()},
}
REFUSED = {
    "LayerNorm of a whole image": "Gained: a trained gain or bias for each position",
    "dropout, pooling and an activation": r"Dropped: .* model.eval\(\)",
    **{name: "Recurrence: its tied weights" for name in CASES if name.startswith("RNN")},
}


def errors(kernel, features, x):
    """Against a copy of the samples, whose dropout masks are others."""
    exact = kernel(x, batches.map_tensors(torch.clone, x), dtype=torch.float64)
    return torch.tensor(
        [centred_error(k, dense(getattr(exact, kind))) for kind, k in features.gram(x).items()]
    )


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_with_every_row_a_landmark_the_features_are_exact(name):
    build, inputs = CASES[name]
    kernel, x = zoo.infinite_width(build(), **NTK), inputs()
    assert errors(kernel, kernel.features(KINDS, 2048).fit(x), x).max() < 1e-4


@pytest.mark.parametrize("name", HELD_OUT)
def test_on_new_samples_the_error_falls_as_the_rank_grows(name):
    build, draw = HELD_OUT[name]
    kernel, x, new = zoo.infinite_width(build(), **NTK), draw(128), draw(12)
    low, high = (errors(kernel, kernel.features(KINDS, rank).fit(x), new) for rank in (8, 128))
    assert (high < 0.5 * low).all()


@pytest.mark.parametrize("name", REFUSED)
def test_a_step_without_features_is_refused_by_name(name):
    build, inputs = CASES[name]
    with pytest.raises(zoo.NoTwinError, match=f"No features for the step {REFUSED[name]}"):
        zoo.infinite_width(build(), **NTK).features(KINDS, 64).cost(inputs())


def test_a_gain_for_each_position_leaves_the_nngp_its_features():
    build, inputs = CASES["LayerNorm of a whole image"]
    kernel, x = zoo.infinite_width(build(), **NTK), inputs()
    assert errors(kernel, kernel.features(["nngp"], 512).fit(x), x) < 1e-4


@pytest.mark.parametrize("name", ["MLP", "outputs with positions", "ReLU, then LayerNorm"])
def test_a_few_uniform_weights_are_not_taken_for_gaussian(name):
    build, inputs = CASES[name]
    model, x = build(), inputs()
    kernel, gaussian = zoo.infinite_width(model), zoo.infinite_width(model, "standard")
    features = kernel.features(KINDS, 512).fit(x)
    assert errors(kernel, features, x).max() < 1e-4 < errors(gaussian, features, x).max() / 10


def test_every_operation_has_features_or_says_why_not():
    operations = {
        definition
        for home, module in list(sys.modules.items())
        if home.startswith("zoo.kernels") and not home.startswith("zoo.kernels.backends")
        for definition in vars(module).values()
        if inspect.isclass(definition) and issubclass(definition, Op)
        if not inspect.isabstract(definition) and definition.__module__ == home
    }
    without = {op.__name__ for op in operations if not RULES.keys() & set(op.__mro__)}
    assert len(operations) > 25
    assert without == {"ByLength"}  # it joins two programs within an exact kernel's call
