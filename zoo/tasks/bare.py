"""A network that was saved without a task."""

from collections.abc import Callable

from torch import Tensor, nn

from zoo.tasks.task import Task


class Bare(Task):
    """It gives the network's outputs as they are, and cannot be trained or scored."""

    saved_as = "bare"

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.MSELoss()

    def setup(self, stage: str) -> None:
        if stage != "predict":
            raise ValueError("The network has no task. Give it one, such as Classification(model).")
