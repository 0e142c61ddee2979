"""What a logger is told of a task."""

from collections.abc import Sequence
from dataclasses import asdict, is_dataclass

from torch import nn
from torch.optim import Optimizer

from zoo.internals.modules import unwrapped
from zoo.models.registry import origin_of
from zoo.runtime.documents import Document
from zoo.saving.values import name_of


def hyperparameters_of(
    model: nn.Module, optimizers: Sequence[Optimizer], named: dict[str, object], **values: object
) -> Document:
    """Return plain values under flat keys, such as `lr`, `warmup` and `model_width`.

    Each object in `named` is given by the name of its class or function.
    """
    model = unwrapped(model)
    names = {key: name_of(getattr(thing, "func", thing)) for key, thing in named.items()}
    values = {"model": name_of(model), **names, **values}
    values |= _flat("model", (origin_of(model) or ("", {}))[1])
    if optimizers:
        defaults = dict(optimizers[0].defaults)
        values |= {"optimizer": name_of(optimizers[0]), "lr": defaults.pop("lr", None)}
        values |= _flat("optimizer", defaults)
    plain = {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}
    return {key: value for key, value in plain.items() if _is_plain(value)}


def _flat(prefix: str, values: Document) -> Document:
    flat: Document = {}
    for name, value in values.items():
        key = f"{prefix}_{name}"
        flat |= _flat(key, asdict(value)) if is_dataclass(value) else {key: value}  # type: ignore[arg-type]
    return flat


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
