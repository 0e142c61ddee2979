"""The base of the ways from raw input to predictions, one for each kind of `Preparation`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, Generic, TypeAlias, TypeVar, cast

from zoo.data.batches import PyGData
from zoo.data.points.clouds import as_batch
from zoo.data.preparation import Preparation
from zoo.errors import DataError
from zoo.runtime.documents import Keywords
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.job import Job
from zoo.task_models.base import transform_of

if TYPE_CHECKING:
    import pandas as pd

    from zoo.report.pictures.sketches import Sketch
    from zoo.serving.predicting.fields import Fields

FAR = 6
"""Input that is typically so many of the training data's deviations off draws a warning."""

Predictions: TypeAlias = "pd.DataFrame | Fields | list[Fields]"
"""A row for each sample or point, or else functions at their points."""
Prepared = TypeVar("Prepared", bound=Preparation)

_HANDLERS: dict[type[Preparation], type["Handler"]] = {}
_HOMES = {
    "functions": "functions",
    "images": "images",
    "labelled functions": "labels",
    "scan pairs": "points.motion",
    "scans": "points.segmentation",
    "shapes": "points.shapes",
    "table": "tables",
    "tensors": "arrays",
}
"""The module of the handler for each `Preparation.kind`, which is imported when it is needed."""


class Handler(ABC, Generic[Prepared]):
    """A subclass names what it `takes`. Its constructor's keyword-only arguments are its options.

    The constructor checks them, so that a wrong option stops the command before its first file.
    """

    takes: ClassVar[type[Preparation]]
    inputs: ClassVar[str]
    """For messages, such as "images"."""
    suffixes: ClassVar[Collection[str]]
    """What a folder is searched for, in lower case. A file that is named is always tried."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "takes" in vars(cls):
            _HANDLERS[cls.takes] = cls

    def __init__(self, model: BatchModel) -> None:
        self.model = model
        self.preparation = cast(Prepared, model.preparation)
        self.sketches: list[Sketch] = []
        """What the job's picture is to show."""
        self.is_sketching = False

    @abstractmethod
    def predict(self, raw: object) -> Predictions:
        """For Python: the predictions for paths or for data in memory. Bad input raises."""

    @abstractmethod
    def write(self, job: Job) -> None:
        """For the command: predict each of `job.files`, within `job.attempt`."""

    def show(self, sketch: "Sketch") -> None:
        """Keep it for the picture. Once that is full, `is_sketching` is false."""
        if self.is_sketching:
            self.sketches.append(sketch)
            self.is_sketching = len(self.sketches) < sketch.most

    def on_clouds(self, clouds: list[PyGData]) -> Output:
        """Run the model on clouds as a datamodule serves them: each transformed, then joined."""
        if (transform := transform_of(self.model.model)) is not None:
            clouds = list(map(transform, clouds))
        output = self.model.outputs(as_batch(clouds))
        if not output.mean.isfinite().all():
            raise DataError("The model gives NaN or infinity for the cloud. Check its units.")
        return output


def handler_for(model: BatchModel, options: Keywords, spelt: Callable[[str], str] = str) -> Handler:
    """`spelt` writes an option's name as the user does."""
    if model.lost_transform:
        raise ValueError(
            f"The model was trained on inputs that went through the transform "
            f"{model.lost_transform}, which it does not hold, so it cannot take raw input. "
            "Give it batches from a datamodule with that transform: model.outputs(batch)."
        )
    if model.preparation is None:
        raise ValueError(
            "The model does not know how its training data was prepared, so it cannot take raw "
            "input. Call it on a batch in its view, as its datamodule serves one: model(batch)."
        )
    import_module(f"zoo.serving.predicting.{_HOMES[model.preparation.kind]}")
    handler = _HANDLERS[type(model.preparation)]
    parameters = inspect.signature(handler).parameters.values()
    known = [option.name for option in parameters if option.kind is option.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(
            f"{spelt(unknown[0])} does not apply to a model of {handler.inputs}. "
            f"It takes {', '.join(map(spelt, known)) or 'no options'}."
        )
    return handler(model, **options)
