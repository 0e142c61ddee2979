"""Which of a cloud's attributes stands for each feature that a model takes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.base import DataError
from datamodules.points.features import attribute
from datamodules.points.readers.contents import Contents
from zoo.pretrained.predicting.points.doubts import Doubts
from zoo.pretrained.predicting.points.sources import Source

Features = str | Mapping[str, str | float] | None
"""As in "remission=intensity/255,range=0.3" or {"remission": "intensity/255", "range": 0.3}."""

_REMISSION = ("intensity", "reflectance", "reflectivity", "scalar_intensity", "i")
_UNNAMED = re.compile(r"column_\d+")


class Choice(NamedTuple):
    field: str | None
    """None for a constant."""
    number: float | None = None
    """The constant, or the field's divisor."""


class Attributes:
    """`names` are the model's features that come from the file. `chosen` are the user's words."""

    def __init__(self, names: Sequence[str], features: Features, doubts: Doubts) -> None:
        self.names, self.doubts = list(names), doubts
        if isinstance(features, str):
            features = dict(part.partition("=")[::2] for part in features.split(","))
        own = {name.lower(): name for name in names if name.lower() not in ("x", "y", "z")}
        self.chosen: dict[str, Choice] = {}
        for name, value in (features or {}).items():
            if name.strip().lower() not in own:
                raise ValueError(
                    f"The model reads no feature {name!r} from a file. "
                    f"It reads: {', '.join(own.values()) or 'none'}."
                )
            self.chosen[own[name.strip().lower()]] = _choice(name, str(value))

    def match(self, source: Source, contents: Contents) -> dict[str, Choice]:
        has = {name.lower() for name in (*"xyz", *contents.attributes)}
        found = {name: Choice(name) for name in self.names if name.lower() in has}
        if "remission" in self.names and (alias := next((n for n in _REMISSION if n in has), None)):
            found.setdefault("remission", Choice(alias))
        found |= self.chosen
        missing = [name for name in self.names if name not in found]
        unnamed = list(filter(_UNNAMED.fullmatch, contents.attributes))
        if missing and len(missing) == len(unnamed):
            found |= dict(zip(missing, map(Choice, unnamed), strict=True))
            if source.is_file:
                taken = f"its unnamed columns are taken for {', '.join(missing)}."
                self.doubts.tell("unnamed", source, f"{taken} --columns names them.")
        elif missing:
            name, fields = missing[0], ", ".join([*"xyz", *contents.attributes])
            raise DataError(
                f"{source.path} has no {name!r}, which the model needs. It has: {fields}. Name the "
                f"field, as in --features {name}=FIELD, or give a constant in its place."
            )
        return {name: found[name] for name in self.names}


def renamed(source: Source, contents: Contents, choices: dict[str, Choice]) -> Contents:
    """With the model's features as its only attributes."""
    features = {}
    for name, (field, number) in choices.items():
        if field is None:
            features[name] = np.full(len(contents.pos), number)
        else:
            values = attribute(source.path, contents, field)
            features[name] = values if number is None else values / number
    return Contents(contents.pos, features, contents.faces)


def require_columns(source: Source, found: Sequence[str], trained: int) -> None:
    if len(found) != trained:
        raise DataError(f"{source.path} gives the features {found}, and the model takes {trained}")


def _choice(name: str, text: str) -> Choice:
    if (constant := _number(text)) is not None:
        return Choice(None, constant)
    field, _, divisor = text.rpartition("/")
    number = _number(divisor) if field else None
    if not text.strip() or number == 0:
        raise ValueError(f"A feature is {name}=FIELD, {name}=FIELD/DIVISOR or {name}=CONSTANT")
    return Choice(text.strip()) if number is None else Choice(field.strip(), number)


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
