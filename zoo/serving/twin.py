"""A fitted twin in the place of a task's network."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor, nn

from zoo.internals.module_state import shallow_copy
from zoo.task_models.base import TaskModel

if TYPE_CHECKING:  # a network's predictions do not wait for the kernels' libraries
    from zoo.inference import KernelRegressor
    from zoo.inference.solvers import Solver
    from zoo.kernels import Kernel

SomeTask = TypeVar("SomeTask", bound=TaskModel)


def method_name(kernel: "Kernel", solver: "Solver") -> str:
    """Return what results call a twin's method: "exact", "low-rank", or how it is estimated."""
    if kernel.method != "exact":
        return kernel.method
    return solver.name if solver.is_approximate else "low-rank" if kernel.rank else "exact"


class Twin(nn.Module):
    """A fitted regressor that is called as its network is, and gives the mean on the CPU."""

    def __init__(self, regressor: "KernelRegressor", network: nn.Module) -> None:
        super().__init__()
        self.regressor, self.has_std = regressor, True  # until they are not wanted, or too large
        self._stds: list[Tensor] | None = None
        # Not as children: the network's random weights must be nowhere to be used.
        shared = (name for name in ("view", "transform") if hasattr(network, name))
        vars(self).update({name: getattr(network, name) for name in shared})

    @property
    def method(self) -> str:
        """Its name: "exact", "features", "nystrom", "low-rank" or "monte_carlo"."""
        regressor = self.regressor
        return method_name(regressor.expansion_.kernel, regressor.chosen_solver(regressor.solver_))

    def limit_of(self) -> nn.Module | None:
        """Return the network whose twin it is, without the weights' values."""
        return self.regressor.kernel_.network()

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        x = args[0] if args else kwargs
        if self._stds is not None and self.has_std and self.regressor.expansion_.has_std:
            try:
                mean, std = self.regressor.predict(x, return_std=True)
            except MemoryError as reason:
                warnings.warn(f"The twin's deviation is left out. {reason}", stacklevel=1)
                self.has_std = False
            else:
                self._stds.append(std)
                return mean
        return self.regressor.predict(x)

    @contextmanager
    def deviations(self) -> Iterator[list[Tensor]]:
        """Collect each call's standard deviations. A twin without any, or too large, adds none."""
        self._stds = []
        try:
            yield self._stds
        finally:
            self._stds = None


def with_twin(task: SomeTask, regressor: "KernelRegressor") -> SomeTask:
    """A copy of the task, whose network is the twin."""
    twin = shallow_copy(task)
    twin.model, twin.raw_units = Twin(regressor, task.model), False
    return twin
