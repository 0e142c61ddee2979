"""A model on some clouds."""

from zoo.data.base import DataError
from zoo.data.batches import PyGData
from zoo.data.points.clouds import as_batch
from zoo.serving.batch_model import BatchModel, Output
from zoo.tasks.hooks import transform_of


def run(model: BatchModel, clouds: list[PyGData]) -> Output:
    """As a datamodule serves them: each through the model's own transform, then joined."""
    if (transform := transform_of(model.model)) is not None:
        clouds = list(map(transform, clouds))
    output = model.outputs(as_batch(clouds))
    if not output.mean.isfinite().all():
        raise DataError("The model gives NaN or infinity for the cloud. Check its units.")
    return output
