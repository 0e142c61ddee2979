"""Plain training: full-batch gradient descent on the objective of the NTK's ridge regression.

That is |f(w) - f(w0) + c - y|^2 / 2 + penalty |w - w0|^2 / 2, where c is the best intercept, if the
twin has one. Where f is linear in w, its minimum is exactly the kernel's prediction, so what
differs comes from the kernel's moving.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from zoo.comparison.explaining.examples import Examples
from zoo.comparison.explaining.tangent import TangentRidge
from zoo.kernels.finite.jacobian import Network
from zoo.runtime.progress import progress_bar

# Of the validation error, or of the predictions if they are smaller.
_STILL, _ARRIVED = 0.02, 0.005
_SHRINK = 0.7
_ROUNDING = 1e-5


@dataclass
class Descent:
    weights: Tensor
    linear: np.ndarray
    """The NTK's coefficients after the very same steps. They tell what is merely unfinished."""
    steps: int
    converged: bool
    learning_rate: float
    final_learning_rate: float


class _Nesterov:
    """`ahead` is where the next gradient is taken."""

    def __init__(self, start: Any) -> None:
        self.ahead = self.point = start

    def step(self, gradient: Any, rate: float, momentum: float) -> None:
        self._last = self.ahead, gradient
        point = self.ahead - rate * gradient
        self.ahead, self.point = point + momentum * (point - self.point), point

    def retake(self, rate: float) -> None:
        """The last step again, without momentum."""
        self.ahead, gradient = self._last
        self.step(gradient, rate, 0.0)


def descend(
    network: Network,
    ridge: TangentRidge,
    train: Examples,
    validation: Examples,
    most_steps: int,
    watch: Callable[[int, Tensor], None],
) -> Descent:
    """At a rate of 1 / (top eigenvalue + penalty), with Nesterov's momentum.

    Momentum leaves the minimum where it is, and needs the root of as many steps. A step that raises
    the objective is taken back, and lowers the rate if it overshot. `watch` is given the weights
    after 1, 2, 4, ... steps, and the last.

    It has converged once its validation predictions stand still, and the linear model has arrived
    under the same steps or the network is below that model's minimum. Standing still alone may
    only be slowness.
    """
    start, penalty = network.start, ridge.penalty
    targets = train.y + train.outputs(partial(network, start))

    def squared_error(weights: Tensor) -> tuple[float, Tensor]:
        wanted = targets
        if train.has_intercept:  # it depends on all batches, so it takes a pass of its own
            outputs = train.outputs(partial(network, weights))
            wanted = outputs + train.less_intercept(targets - outputs)
        parts = train.parts(wanted)

        def loss(output: Tensor, number: int) -> Tensor:
            return (output - parts[number]).double().square().sum() / 2

        return train.gradient(network, weights, loss)

    goal = validation.outputs(ridge.predictor(ridge.solution))
    size = min(ridge.error, validation.less_intercept(goal).norm().item())
    first_rate = rate = 1 / (ridge.top_eigenvalue + penalty)
    # The change from the start, whose small steps the weights' own rounding would lose.
    ours, linear = _Nesterov(0 * start), _Nesterov(0 * ridge.solution)
    least, before, run = math.inf, 0 * start, 0
    check, checked, converged = 8, 0 * goal, False
    steps = range(1, most_steps + 1)
    for step in progress_bar("Plain training", steps, unit=" steps"):
        objective, gradient = squared_error(start + ours.ahead)
        objective += penalty * ours.ahead.double().square().sum().item() / 2
        gradient += penalty * ours.ahead
        if objective <= least * (1 + _ROUNDING):
            root = math.sqrt(rate * penalty)
            momentum = min(run / (run + 3), (1 - root) / (1 + root))
            ours.step(gradient, rate, momentum)
            linear.step(ridge.residual(linear.ahead), rate, momentum)
            least, before, run = min(least, objective), gradient, run + 1
        else:
            if run <= 1 or not gradient @ before > 0:
                rate *= _SHRINK
            ours.retake(rate)
            linear.retake(rate)
            run = 1
        if step in (check, most_steps):
            predicted = validation.outputs(
                train.with_intercept(network.centred(start + ours.point))
            )
            is_still = step == check and (predicted - checked).norm() <= _STILL * size
            converged = bool(is_still) and (
                least <= ridge.least_objective
                or (validation.outputs(ridge.predictor(linear.point)) - goal).norm()
                <= _ARRIVED * size
            )
            check, checked = max(step + 4, round(1.25 * step)), predicted
        if converged or step == most_steps or step.bit_count() == 1:
            watch(step, start + ours.point)
        if converged:
            break
    return Descent(start + ours.point, linear.point, step, bool(converged), first_rate, rate)
