"""The half of each task that predicts. It needs no Lightning, which takes seconds to import."""

from torch import nn

from zoo.saving import architecture, frozen
from zoo.saving.spec import ModelSpec
from zoo.task_models.base import TaskModel
from zoo.task_models.operator import OperatorModel
from zoo.task_models.samples import ClassificationModel, RegressionModel, SegmentationModel

__all__ = ["TaskModel", "restored"]

_MODELS: dict[str | None, type[TaskModel]] = {
    "bare": TaskModel,
    "classification": ClassificationModel,
    "flow": TaskModel,
    "operator": OperatorModel,
    "regression": RegressionModel,
    "segmentation": SegmentationModel,
}
OF_TRAINING = frozenset(
    {"schedule", "schedule_interval", "warmup", "class_weights", "mean_over", "lovasz"}
    | {"moving_weight", "data_weight", "h1_weight", "residual_weight"}
)
"""The tasks' arguments on which no prediction depends."""


def restored(spec: ModelSpec, network: nn.Module | None = None) -> TaskModel | None:
    """Build what predicts as a saved task does, with random weights.

    Args:
        spec: As a model file or a checkpoint holds it.
        network: Stands in for the described one.

    Returns:
        None if only the task itself can: it is a user's, or has arguments that are unknown here.
    """
    saved = spec.task
    if saved is None or saved.own_class or saved.name not in _MODELS:
        return None
    model = _MODELS[saved.name]()
    arguments = {name: v for name, v in saved.arguments.items() if name not in OF_TRAINING}
    model.link = arguments.pop("link", "auto")
    model.model = architecture.build(spec.architecture, network)
    try:
        model.restore(**arguments)
    except TypeError:
        return None
    model.saved, model.trained_on, model.raw_units = saved, spec.data, saved.raw_units
    frozen.freeze(model.model, saved.frozen)
    return model
