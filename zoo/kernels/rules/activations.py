"""Pointwise functions: in closed form where there is one, and otherwise by quadrature."""

import operator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.links import LINKS
from zoo.kernels.program import duals
from zoo.kernels.program.registry import Call, Target, kernel_rule, without_rule
from zoo.kernels.program.signal import Known, Signal


def _spellings(*names: str) -> list[Target]:
    """In place too: a replay of the graph shows whether anything else reads the tensor."""
    names += tuple(f"{name}_" for name in names)
    return [
        getattr(home, name) for name in names for home in (torch, Tensor, F) if hasattr(home, name)
    ]


_CLOSED_FORMS: dict[Target, duals.Dual] = {
    target: dual
    for dual, targets in {
        duals.relu: [nn.ReLU, *_spellings("relu")],
        duals.tanh: [nn.Tanh, *_spellings("tanh")],
        duals.sigmoid: [nn.Sigmoid, torch.special.expit, *_spellings("sigmoid")],
        duals.absolute: [operator.abs, *_spellings("abs")],
        duals.erf: [torch.special.erf, *_spellings("erf")],
        duals.sine: _spellings("sin"),
        duals.sign: _spellings("sign"),
    }.items()
    for target in targets
}
_MODULES = (
    *(nn.CELU, nn.ELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.LogSigmoid, nn.Mish),
    *(nn.ReLU6, nn.SELU, nn.SiLU, nn.Softplus, nn.Softshrink, nn.Softsign, nn.Tanhshrink),
)
_FUNCTIONS = _spellings(
    *("celu", "elu", "hardsigmoid", "hardswish", "hardtanh", "logsigmoid", "mish", "relu6", "selu"),
    *("silu", "softplus", "softshrink", "softsign", "tanhshrink"),
    *("atan", "clamp", "clip", "cos", "exp", "pow", "square"),
)

without_rule(
    *(target for target, link in LINKS.items() if link != "sigmoid"),
    reason="a softmax has a rule only as a model's last step, where it is a link",
)


@kernel_rule(*_CLOSED_FORMS, *_MODULES, *_FUNCTIONS, operator.pow)
def pointwise(call: Call, input: Signal | Known, *args: object, **kwargs: object) -> Signal:
    dual = _CLOSED_FORMS.get(
        type(call.target) if isinstance(call.target, nn.Module) else call.target
    )
    return _activated(call, dual, input, args, kwargs)


@kernel_rule(nn.GELU, F.gelu)
def gelu(call: Call, input: Signal, **kwargs: object) -> Signal:
    is_exact = getattr(call.target, "approximate", kwargs.get("approximate", "none")) == "none"
    return _activated(call, duals.gelu if is_exact else None, input, (), kwargs)


@kernel_rule(nn.LeakyReLU, F.leaky_relu)
def leaky_relu(
    call: Call, input: Signal, negative_slope: float = 0.01, inplace: bool = False
) -> Signal:
    slope = getattr(call.target, "negative_slope", negative_slope)
    return input.activated(lambda u: F.leaky_relu(u, slope), duals.LeakyReLU(slope))


def _activated(
    call: Call,
    dual: duals.Dual | None,
    x: Signal | Known,
    args: tuple,
    kwargs: dict,
) -> Signal:
    options = (*args, *kwargs.values())
    if not (
        isinstance(x, Signal) and all(isinstance(o, int | float | str | None) for o in options)
    ):
        raise NoTwinError("only constant numbers as its options have a rule")
    return x.activated(lambda u: call.target(u, *args, **kwargs), dual)
