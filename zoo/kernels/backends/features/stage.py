"""Steps that act on each position alone, taken as one kernel between vectors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import Normalise, Window
from zoo.kernels.program.non_gaussian import NonGaussianActivation
from zoo.kernels.program.plain import Interpreter
from zoo.kernels.program.quadrature import ByQuadrature
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step


@formula("stage_input")
@dataclass(frozen=True)
class StageInput(ops.Input):
    """Rows whose variances a side knows, as the left one does their covariance with the right."""

    is_windowed: bool

    @property
    def are_patches(self) -> bool:
        return self.is_windowed

    def __call__(self, context: Context) -> Covariance:
        if context.own:
            variances = context.left.known["variances"][:, None, None]
            return Covariance(variances, torch.zeros_like(variances))
        return context.left.known["covariance"]


class Stage:
    """The steps from `source` to `last`, which the plain back end runs between rows and landmarks.

    So a whole MLP, with its norms and residual sums, takes one set of landmarks, and nothing is
    lost between its layers.

    Attributes:
        effort: Its time on one response, in that of a usual step.
        activation: Its operation, if it is one activation alone.
        reads_data: It corrects for uniform weights, and so needs its rows themselves.
    """

    def __init__(self, source: Step, last: Step) -> None:
        is_windowed = isinstance(source.op, Window)
        steps = {source: Step(StageInput("rows", 1, (), is_windowed), (), 1)}
        for step in last.in_order(stop=lambda step: step is source):
            if step is not source:
                steps[step] = Step(step.op, tuple(steps[each] for each in step.inputs), 1)
        self._interpreter = Interpreter(steps[last])
        self.effort = sum(step.op.effort for step in list(steps)[1:])
        self.reads_data = any(isinstance(step.op, NonGaussianActivation) for step in steps)
        is_alone = len(steps) == 2 and type(last.op) is ops.Activation
        self.activation = last.op if is_alone and isinstance(last.op, ops.Activation) else None
        self._is_closed_form = all(_is_closed_form(step.op) for step in list(steps)[1:])
        self._is_scale_free = self.is_homogeneous(1.0, 1e-12)

    def is_homogeneous(self, variance: float, tolerance: float) -> bool:
        """Whether the result grows as each side's norm does, around this variance."""
        if self.activation is None:
            return False
        sizes = torch.tensor([1, 1 / 3, 3], dtype=torch.float64).view(3, 1, 1)
        k = variance * sizes * torch.tensor([0.0, 0.5, 0.9], dtype=torch.float64).view(1, 3, 1)
        right = torch.full((1, 3, 1), variance, dtype=torch.float64)
        values = self.activation.dual(k, variance * sizes**2, right)[0] / sizes
        return bool((values - values[:1]).abs().max() <= tolerance * values.abs().max())

    def side(self, variances: Tensor, data: Tensor | None) -> Side:
        """Rows with these variances, which are the mean squares of `data` if it `reads_data`."""
        side = Side({"variances": variances, "rows": data}, len(variances), variances.device)
        return side if self.activation else self._interpreter.prepare(side)

    def variances(self, side: Side) -> Tensor:
        """K of each row with itself, after the stage."""
        return self._interpreter.plan.run(side, side, own=True).nngp.flatten()

    def __call__(
        self, k: Tensor, t: Tensor | None, left: Side, right: Side
    ) -> tuple[Tensor, Tensor | None]:
        """K and, if it is given, T after the stage, from those before it: [left, right]."""
        op = self.activation
        # Quadrature, and the differences in a gain's term, need float64.
        is_plain = op and not isinstance(op.dual, ByQuadrature)
        if not (op and is_plain and (t is None or not op.gain or self._is_scale_free)):
            k = (k if self._is_closed_form else k.double())[..., None]
            given = Covariance(k, torch.zeros_like(k) if t is None else t.to(k)[..., None])
            if op:
                left, right = map(self._interpreter.prepare, (left, right))
            left, right = (
                replace(side, variances={step: v.to(k) for step, v in side.variances.items()})
                for side in (left, right)
            )
            # A side of its own, or dropout would take equal rows for one sample.
            left = replace(left, known=left.known | {"covariance": given})
            after = self._interpreter.plan.run(left, right)
            return after.nngp[..., 0], None if t is None else after.ntk[..., 0]
        rows, columns = (side.known["variances"].to(k) for side in (left, right))
        values, slopes = op.dual(k, rows[:, None], columns[None])
        if t is None:
            return values, None
        return values, op.combined(Covariance(k, t), [values, slopes, values]).ntk


def _is_closed_form(op: Op) -> bool:
    """Whether float32 is enough for it."""
    if type(op) is ops.Activation:
        return not (op.gain or isinstance(op.dual, ByQuadrature))
    return type(op) in (ops.Affine, ops.Scale, Normalise)
