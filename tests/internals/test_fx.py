import math

import torch
from torch import nn

from zoo.internals.fx import LocalTracer


def whole(x):
    return 2 * x + 1


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.function(self, x)


def targets(model, *functions):
    graph = LocalTracer(list(functions), wraps=True).trace(model)
    return [node.target for node in graph.nodes]


def test_parameters_are_read_through_the_modules_dict():
    assert "gain" in targets(model := Model(lambda m, x: m.gain * x))
    assert isinstance(model.gain, nn.Parameter)


def test_compiled_call_impl():
    (model := Model(lambda m, x: m.layer(x))).layer.compile(backend="eager")
    assert "_compiled_call_impl" in vars(model.layer)
    assert targets(model) == ["x", "layer", "output"]


def test_patcher_and_autowrap_check():
    assert math.sqrt in targets(Model(lambda m, x: x / math.sqrt(x.size(1))))


def test_patch_wrapped_functions():
    assert len in targets(Model(lambda m, x: x / len(x)))


def test_find_proxy():
    assert targets(Model(lambda m, x, call=whole: call(x)), whole) == ["x", whole, "output"]
    assert whole(1) == 3


torch.fx.wrap("len")
