"""Products that sum over an axis: of two layers' channels, with a matrix, or over positions."""

import operator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.program import ops
from zoo.kernels.program.registry import Call, Weight, kernel_rule
from zoo.kernels.program.signal import Known, Signal
from zoo.kernels.rules.linear_maps import position_map
from zoo.kernels.rules.parameters import by_matrix
from zoo.kernels.rules.pooling import total
from zoo.kernels.rules.rearranging import rearrange
from zoo.kernels.rules.sums import Operand, add, product

_NAMES = "matmul", "mm", "bmm"


@kernel_rule(operator.matmul, *(getattr(home, name) for home in (torch, Tensor) for name in _NAMES))
def matmul(call: Call, input: Operand, other: Operand) -> object:
    if unchecked := _unchecked(input, other):
        return unchecked
    if isinstance(input, Signal) and isinstance(other, Signal):
        if min(len(input.shape or ()), len(other.shape or ())) < 2:
            raise NoTwinError("it mixes the samples of a batch")
        left = input.rearranged(lambda ids: ids[..., None])
        return total(call, product(left, other.rearranged(lambda ids: ids[..., None, :, :])), -2)
    if isinstance(other, Weight) and isinstance(input, Signal | Known):
        return by_matrix(call, input, other)
    is_fixed = isinstance(other, Known) and other.is_fixed
    if is_fixed and isinstance(input, Signal) and input.has_channels_on(-1):
        return by_matrix(call, input, other)  # type: ignore[arg-type]
    return position_map(call, input, other)


@kernel_rule(F.linear)
def linear(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> object:
    transposed = rearrange(call._replace(target=torch.t), weight)  # type: ignore[arg-type]
    y = matmul(call._replace(target=torch.matmul), input, transposed)
    return y if bias is None else add(call._replace(target=torch.add), y, bias)  # type: ignore[arg-type]


@kernel_rule(torch.einsum)
def einsum(call: Call, equation: str, *operands: Operand) -> object:
    if unchecked := _unchecked(*operands):
        return unchecked
    if not all(isinstance(operand, Signal) for operand in operands):
        return position_map(call, equation, *operands)
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or not arrow or any(len(set(term)) < len(term) for term in terms):
        raise NoTwinError("only two operands, with their result's axes stated, have a rule")
    summed = "".join(sorted(set(given) - {",", *result}))

    def spread(x: Signal, term: str) -> Signal:
        """With an axis for every letter, those of the result first."""
        assert x.shape is not None
        if len(x.shape) != len(term):
            raise NoTwinError("an ellipsis has a rule only where it stands for one axis")
        order = [term.index(letter) for letter in result + summed if letter in term]
        index = tuple(slice(None) if letter in term else None for letter in result + summed)
        return x.rearranged(lambda ids: ids.permute(order)[index])

    y = product(*map(spread, operands, terms))  # type: ignore[arg-type]
    for axis in sorted(range(len(result), len(result + summed)), key=y.has_channels_on)[::-1]:
        y = total(call, y, axis, keepdim=True)  # the channels first, while they are a product's
    return y.rearranged(lambda ids: ids.reshape(ids.shape[: len(result)]))


@kernel_rule(torch.nn.GLU, F.glu)
def glu(call: Call, input: Signal, dim: int = -1) -> Signal:
    halves = rearrange(
        call._replace(target=torch.chunk), input, 2, getattr(call.target, "dim", dim)
    )
    if input.shape is None:
        return input.then(ops.Affine(1))
    return product(halves[0], call.apply(torch.nn.Sigmoid(), halves[1]))


def _unchecked(*operands: Operand) -> Signal | None:
    """Without an input nothing tells which axis is summed, so the best is assumed."""
    first = next((x for x in operands if isinstance(x, Signal)), None)
    if first is None and isinstance(operands[0], Known) and operands[0].example is None:
        first = operands[0].along(-1)
    if first is None or first.shape is not None:
        return None
    return replace(Signal.of_weights(first.step, object(), 0, None), width=None)
