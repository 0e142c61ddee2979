"""What a logger is told of a task."""

from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

from zoo.kernels.inspecting import unwrapped
from zoo.models.registry import origin_of
from zoo.saving.values import name_of

if TYPE_CHECKING:
    from zoo.tasks.task import Task


def hyperparameters_of(task: "Task") -> dict[str, Any]:
    """Plain values under flat keys, such as `lr`, `warmup`, `model_width`."""
    model = unwrapped(task.model)
    values: dict[str, Any] = {
        "task": name_of(task),
        "model": name_of(model),
        "loss": _name(task.loss),
    }
    values |= {"schedule": _name(task.schedule), **task.arguments(), "compile": task.compiles}
    values |= _flat("model", (origin_of(model) or ("", {}))[1])
    if optimizers := task._trainer and task.trainer.optimizers:
        defaults = dict(optimizers[0].defaults)
        values |= {"optimizer": name_of(optimizers[0]), "lr": defaults.pop("lr", None)}
        values |= _flat("optimizer", defaults)
    plain = {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}
    return {key: value for key, value in plain.items() if _is_plain(value)}


def _name(thing: Any) -> str:
    return name_of(getattr(thing, "func", thing))


def _flat(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}_{name}"
        flat |= _flat(key, asdict(value)) if is_dataclass(value) else {key: value}  # type: ignore[arg-type]
    return flat


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
