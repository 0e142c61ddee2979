"""The shipped models. Nothing here imports torch, so listing them is quick."""

from pathlib import Path
from typing import Any

from zoo.errors import suggest
from zoo.pretrained import format

WEIGHTS = Path(__file__).with_name("weights")


def names() -> list[str]:
    """Each is the name of the recipe that trained it."""
    return sorted(f"{file.parent.name}/{file.stem}" for file in WEIGHTS.glob(f"*/*{format.SUFFIX}"))


def file_of(name: str) -> Path:
    return WEIGHTS / f"{name}{format.SUFFIX}"


def card(name: str) -> dict[str, Any]:
    return (format.read_document(file_of(name)) or {})["card"]


def unknown(name: str) -> str:
    return f"There is no pretrained model, file or folder {name!r}. {suggest(name, names())}"
