"""One kernel program for two sides whose samples differ in their numbers of positions."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.kernels.program import maps, ops
from zoo.kernels.program.formulas import formula, formula_of
from zoo.kernels.program.function_ops import Computed, Integral, Mapped, Synthesis
from zoo.kernels.program.non_gaussian import NonGaussianActivation
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step
from zoo.kernels.rules.sums import Masked

Pair = tuple[Step, Step]


class Unlike(Exception):
    """The two sides' programs do not describe one network."""


@formula("unchanged")
@dataclass(frozen=True)
class Unchanged(maps.Reweighting):
    """For a side that needs no step, as a mean over one position does not."""

    def factors(self, side: Side, step: Step) -> Tensor:
        return torch.ones(side.samples, 1, dtype=torch.float64, device=side.device)


@formula("by_length", version=2)
@dataclass(frozen=True, eq=False)
class ByLength(Op):
    """K' = sum_g L_g K M_g^T, where one side's operation has the maps L_g and the other's M_g.

    A side is told by the shape of a sample of its known value `name`.
    """

    name: str
    ops: dict[tuple[int, ...], Op]

    def on(self, side: Side) -> Op:
        return self.ops[side.known[self.name].shape[1:]]

    def reads_pairs(self, pairs: bool) -> bool:
        return True

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        left, right = self.on(context.left), self.on(context.right)
        if left is right:
            return left(context, k)
        if _is_shift(left) and _is_shift(right):
            return ops.Affine(1, (left.b_var * right.b_var) ** 0.5)(context, k)  # type: ignore[attr-defined]
        return k.map(lambda k: maps.on_both_sides(_apply(left), _apply(right), k, context))


def merged(left: Step, right: Step, name: str, shapes: tuple, have_points: bool) -> Step:
    """The two programs as one.

    Args:
        left: One side's last step.
        right: The other's.
        name: A known value whose samples have a shape for each side.
        shapes: Those two.
        have_points: The samples are functions with their points, which their layers' ops read.
    """
    done: dict[Pair, Step] = {}
    waiting = [(left, right)]
    while waiting:  # recursion would limit the depth
        first, second, sources = _aligned(*(pair := waiting[-1]), have_points)
        if missing := [source for source in sources if source not in done]:
            waiting += missing
        elif waiting.pop() not in done:
            is_shared = _is_shared(first, second, have_points)
            op = first if is_shared else ByLength(name, {shapes[0]: first, shapes[1]: second})
            inputs = tuple(done[source] for source in sources)
            done[pair] = Step(op, inputs, max(step.positions for step in pair))
    return done[left, right]


def _aligned(left: Step, right: Step, have_points: bool) -> tuple[Op, Op, list[Pair]]:
    """Each side's operation, and the pairs of their inputs.

    Plain linear maps act on each side alone, so it does not matter which of them meet.
    """
    is_plain = [_is_plain_map(step.op, have_points) for step in (left, right)]
    if is_plain == [True, False]:
        return left.op, Unchanged(), [(left.inputs[0], right)]
    if is_plain == [False, True]:
        return Unchanged(), right.op, [(left, right.inputs[0])]
    is_alike = type(left.op) is type(right.op) and len(left.inputs) == len(right.inputs)
    if not (is_alike or all(is_plain)):
        raise Unlike
    return left.op, right.op, list(zip(left.inputs, right.inputs, strict=True))


def _is_plain_map(op: Op, have_points: bool) -> bool:
    """Whether K' = L K L^T, for one matrix L of each sample."""
    if isinstance(op, Mapped):
        return not have_points
    if isinstance(op, maps.Gather):
        return len(op.groups) == 1
    return isinstance(op, maps.Matrix | maps.BlockMean | maps.GlobalMean | ops.Scale | Masked)


def _is_shared(first: Op, second: Op, have_points: bool) -> bool:
    """Whether `first` serves both sides. Otherwise `ByLength` can join the two."""
    if _is_plain_map(first, have_points) or isinstance(first, Unchanged):
        return first == second
    if isinstance(first, maps.Window) or _is_shift(first):
        is_joinable = _groups(first) == _groups(second) and _is_shift(first) == _is_shift(second)
    elif isinstance(first, maps.Gather):
        is_joinable = first.shares.tolist() == second.shares.tolist()  # type: ignore[attr-defined]
    elif isinstance(first, maps.PositionMap) and not formula_of(type(first)):
        is_joinable = not first.needs_variances  # a user's map may be made for its side's length
    elif _is_same(first, second, have_points):
        return True
    else:
        is_joinable = False
    if not is_joinable:
        raise Unlike
    return first == second


def _is_same(first: Op, second: Op, have_points: bool) -> bool:
    """A constant of the model, and so of an operation, may have come from a side's length."""
    if isinstance(first, Computed | Mapped | Integral | Synthesis):
        return have_points
    if isinstance(first, NonGaussianActivation):
        first, second = first.gaussian, second.gaussian  # type: ignore[attr-defined]
    if isinstance(first, ops.Activation) and first != second:
        probe = torch.tensor([[0.5], [1.0], [2.0]], dtype=torch.float64)
        ours, theirs = (torch.stack(op.moments(*probe)) for op in (first, second))  # type: ignore[attr-defined]
        return torch.allclose(ours, theirs, rtol=1e-12, atol=0)
    return first == second if isinstance(first, ops.Affine | ops.Sum) else not first.fixed_shape


def _is_shift(op: Op) -> bool:
    """Whether it adds a constant, and does nothing else."""
    return type(op) is ops.Affine and replace(op, b_var=0.0) == ops.Affine(1)


def _groups(op: Op) -> int:
    if isinstance(op, maps.Window):
        return torch.Size(op.size).numel()
    return len(op.groups) if isinstance(op, maps.Gather) else 1


def _apply(op: Op) -> maps.Apply:
    if isinstance(op, ops.Scale):
        return lambda values, side, step: values.unsqueeze(-2) * op.w_var**0.5
    assert isinstance(op, maps.PositionMap)
    return op.apply
