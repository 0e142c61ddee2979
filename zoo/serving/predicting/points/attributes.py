"""Which of a cloud's attributes stands for each feature that a model takes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zoo.data.points.features import attribute
from zoo.data.points.ranges import INTENSITIES, Range, bands_of, may_share_a_scale
from zoo.data.points.readers.contents import Contents
from zoo.data.points.scan_preparation import Scanned
from zoo.data.points.shape_preparation import ShapePreparation
from zoo.errors import DataError
from zoo.serving.predicting.points.input_checks import InputChecks
from zoo.serving.predicting.points.sources import Source

Features = str | Mapping[str, str | float] | None
"""As in "remission=intensity/255,range=0.3" or {"remission": "intensity/255", "range": 0.3}."""

_UNNAMED = re.compile(r"column_\d+")


class Choice(NamedTuple):
    field: str | None
    """None for a constant."""
    number: float | None = None
    """The constant, or the field's divisor."""


class Attributes:
    """`names` are the model's features that come from the file. `chosen` are the user's words.

    `constants` stand in for the features that a file may lack.
    """

    def __init__(
        self,
        names: Sequence[str],
        features: Features,
        checks: InputChecks,
        constants: Mapping[str, float] | None = None,
    ) -> None:
        self.names, self.checks, self.constants = list(names), checks, constants or {}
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
        if "remission" in self.names and (
            alias := next((n for n in INTENSITIES if n in has), None)
        ):
            found.setdefault("remission", Choice(alias))
        found |= self.chosen
        missing = [name for name in self.names if name not in found]
        unnamed = list(filter(_UNNAMED.fullmatch, contents.attributes))
        if missing and len(missing) == len(unnamed):
            found |= dict(zip(missing, map(Choice, unnamed), strict=True))
            if source.is_file:
                taken = f"its unnamed columns are taken for {', '.join(missing)}."
                self.checks.tell("unnamed", source, f"{taken} --columns names them.")
        elif missing and not unnamed and set(missing) <= set(self.constants):
            found |= {name: Choice(None, self.constants[name]) for name in missing}
            if contents.attributes:
                told = f"it has no {missing[0]}, so the model goes without. If another field holds "
                self.checks.tell("lacking", source, f"{told}it: --features {missing[0]}=FIELD.")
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


def scale_factors(
    source: Source,
    trained: Scanned | ShapePreparation,
    choices: dict[str, Choice],
    columns: Sequence[str],
    ranges: Sequence[Range],
) -> np.ndarray:
    """For each column, what brings a colour or an intensity to the training data's scale."""
    factors = np.ones(len(columns))
    for (name, band), own in zip(bands_of(columns).items(), ranges, strict=True):
        features = dict.fromkeys(columns[i].partition("[")[0] for i in band)
        is_divided = any(choices[feature].number is not None for feature in features)
        if name not in trained.ranges or is_divided or not own.reach:
            continue
        own, usual = own.given(trained.full_scale), Range(*trained.ranges[name])
        if own.full and usual.full:
            factors[band] = usual.full / own.full
        elif not may_share_a_scale([own, usual]):
            mend = ",".join(f"{feature}={choices[feature].field}/DIVISOR" for feature in features)
            raise DataError(
                f"{source.path} has {name} values {own}, and the training data's are {usual}. Give "
                f"the divisor between the two scales, even if it is 1: --features {mend}. "
                "From 16 bits to 8 it is 257."
            )
    return factors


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
