"""The description of a saved model: all that builds it again, but for its weights.

A model file holds it as its document, and a checkpoint under the key `blueprint`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from zoo.data.preparation import DataSpec
from zoo.runtime.documents import Document, Settings
from zoo.saving.values import plain

CHECKPOINT_KEY = "blueprint"

_EARLIER_ARGUMENTS: dict[str, Document] = {
    "pccn-segmentation": {"anchor": "corner", "radial": False}
}
"""A file has all the arguments of its time. Without one of these, its network had this value."""


@dataclass(frozen=True)
class ArchitectureSpec:
    """A network without its weights.

    Attributes:
        name: Its registered name, or None if no name and arguments would build it again.
        arguments: Those of its constructor, as plain values.
        priors: By each layer's path, the priors that the arguments do not give.
        class_name: For messages, what a network without a `name` is called.
        changed: What sets it apart from the registered network that it was built as.
        ratios: By each parameter's path, muP's ratios of its fans, unless the arguments give them.
    """

    name: str | None
    priors: Mapping[str, Settings]
    arguments: Settings = field(default_factory=dict)
    class_name: str | None = None
    changed: str | None = None
    ratios: Mapping[str, list[float]] | None = None

    @classmethod
    def from_document(cls, saved: Settings) -> Self:
        priors, ratios = saved["priors"], saved.get("ratios")
        if saved["name"] is not None:
            arguments = _EARLIER_ARGUMENTS.get(saved["name"], {}) | saved["arguments"]
            return cls(saved["name"], priors, arguments, ratios=ratios)
        return cls(None, priors, {}, saved["class"], saved.get("changed"), ratios)

    def to_document(self) -> Document:
        weights: Document = {"priors": self.priors}
        weights |= {} if self.ratios is None else {"ratios": self.ratios}
        if self.name is not None:
            return {"name": self.name, "arguments": self.arguments, **weights}
        changed = {"changed": self.changed} if self.changed else {}
        return {"name": None, "class": self.class_name, **weights, **changed}


@dataclass(frozen=True)
class TaskSpec:
    """A task without its network. The defaults are what a file of format 1 means.

    Attributes:
        name: Its key in the table of tasks.
        own_class: The name of a user's subclass that predicts in another way than that task.
        arguments: The constructor's arguments that are plain values.
        objects: The names of its other arguments that were given, which are code.
        loss: The name and arguments of a given loss, if that is one of PyTorch's own.
        raw_units: Whether the network works in the data's own units.
        lr: The learning rate, if one was set on the task.
        frozen: The `weights` and running `statistics` that training leaves as they are.
        ignore_index: The label that the loss leaves out.
        knows_losses: Whether its format would have held the loss, had that been PyTorch's.
    """

    name: str | None
    own_class: str | None
    arguments: Settings
    objects: Sequence[str]
    loss: Settings | None = None
    raw_units: bool = False
    lr: float | None = None
    frozen: Mapping[str, list[str]] = field(default_factory=dict)
    ignore_index: int | None = None
    knows_losses: bool = True

    @classmethod
    def from_document(cls, saved: Settings) -> Self:
        known = {entry.name: saved[entry.name] for entry in fields(cls) if entry.name in saved}
        known["knows_losses"] = "loss" in saved
        return cls(**known)

    def to_document(self) -> Document:
        return {name: value for name, value in vars(self).items() if name != "knows_losses"}


@dataclass(frozen=True)
class ModelSpec:
    """A saved network or twin.

    Attributes:
        architecture: The network, or the twin's network. A `SignKernel` has none.
        task: Its task. A bare `KernelRegressor` has none, and no `data`.
        data: What it knows of its training data.
        twin: A fitted regressor's state, as `zoo.inference.restoring` writes and reads it.
        card: Where it comes from and what it scored. A checkpoint has none.
        version: The format of the file that it was read from, if any.
    """

    architecture: ArchitectureSpec | None
    task: TaskSpec | None = None
    data: DataSpec = field(default_factory=DataSpec)
    twin: Document | None = None
    card: Document | None = None
    version: int | None = None

    @classmethod
    def from_document(cls, saved: Settings) -> Self:
        network, task = saved["architecture"], saved["task"]
        return cls(
            network and ArchitectureSpec.from_document(network),
            task and TaskSpec.from_document(task),
            DataSpec.from_document(saved["data"]) if task else DataSpec(),
            saved.get("twin"),
            saved.get("card"),
            saved.get("version"),
        )

    @classmethod
    def in_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self | None:
        """Return a checkpoint's spec, or None if none of our tasks wrote it."""
        saved = checkpoint.get(CHECKPOINT_KEY)
        return saved and cls.from_document({**saved, "version": checkpoint.get("zoo_version")})

    def to_document(self) -> Document:
        """Return it as plain values and tensors, which load without running any code."""
        document: Document = {"task": self.task and self.task.to_document()}
        if self.task:
            document["data"] = self.data.to_document()
        if self.card is not None:
            document["card"] = self.card
        document["architecture"] = self.architecture and self.architecture.to_document()
        if self.twin is not None:
            document["twin"] = self.twin
        return plain(document)
