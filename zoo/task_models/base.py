"""A network with the way from a batch to a prediction in the data's own units."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import LoaderBatch, unpack
from zoo.data.preparation import DataSpec
from zoo.internals.module_state import WithMetadata
from zoo.layers.precision import widened
from zoo.runtime.documents import Settings
from zoo.saving.spec import TaskSpec
from zoo.saving.weights import state_of

Model = Callable[[Any], Tensor]
"""A network, or what stands in for it: a function from a batch's inputs to its outputs."""


class TaskModel(WithMetadata):
    """The base of every `Task`. On its own, it stands for a saved task until that is needed."""

    model: nn.Module
    link: str | None
    trained_on: DataSpec | None
    saved: TaskSpec
    """The task that it stands for. A `Task` has none."""
    raw_units = False
    """Whether the network works in the data's own units, as one with its own training step does."""
    _compiled: Callable[..., Tensor] | None = None

    def restore(self) -> None:
        """Take up the saved task's arguments that predictions depend on, which a subclass names."""

    def predict(self, batch: LoaderBatch, model: Model | None = None) -> Tensor:
        """Return the prediction for a batch, in the data's own units.

        Args:
            batch: As a loader gives it. Its targets may be left out.
            model: What stands in for the network, such as a twin: a function of a batch's inputs.
        """
        return (model or self.network)(unpack(batch).inputs)

    def network(self, inputs: batches.Inputs) -> Tensor:
        run = self._compiled if self._compiled and self.training else self.model
        args, kwargs = batches.arguments_for(self.model, inputs)
        return widened(run(*args, **kwargs))  # half precision cannot hold the data's own units

    def forward(self, x: Any) -> Tensor:
        return self.predict((x,))

    def deviation(self, stds: Sequence[Tensor], batch: LoaderBatch) -> Tensor:
        """Return the standard deviation of `predict`, from a twin's for each call that it made."""
        return stds[0]

    def with_own_loss(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return saved weights, with this task's for the loss: no prediction depends on those."""
        own = {name: value for name, value in state_of(self).items() if name.startswith("loss.")}
        return {
            name: value for name, value in weights.items() if not name.startswith("loss.")
        } | own

    def before_loading(self, state: Mapping[str, Tensor], metadata: Settings) -> None:
        # The task's own buffers are statistics of the data, so the checkpoint knows their shapes.
        for name, buffer in self.named_buffers(recurse=False):
            if name in state:
                setattr(self, name, buffer.new_empty(state[name].shape))


def transform_of(model: nn.Module) -> Callable[[Any], Any] | None:
    """Return the model's own `transform`, which each cloud goes through before it is batched."""
    transform = getattr(model, "transform", None)
    return transform if callable(transform) else None


@contextmanager
def evaluating(task: nn.Module) -> Iterator[None]:
    """Put a task in eval mode for a while. In training, a prediction would change BatchNorm."""
    modes = {module: module.training for module in task.modules()}
    if any(modes.values()):
        task.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode:  # a module's `setattr` is slow
                module.training = mode
