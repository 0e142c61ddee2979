"""The values that each key of a study takes, as they are given and as a run reads them."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.comparison.options import OptionError
from zoo.comparison.variations import SUBSET, Changes, Subject, grid
from zoo.recipes import dotted, plain_key
from zoo.training.config import RunConfig

Values = dict[str, list[Any]]
"""Those that each varied key takes."""

_SUBSETS = {
    "data.max_train_samples": SUBSET,
    "data.train_samples": SUBSET,
    "twin.max_train_samples": "twin.train_subset",
}
"""The keys that would change the validation set too, and those that do not."""


def listed(vary: Sequence[tuple[str, Any]]) -> Values:
    """Return each key in one spelling, with its values as JSON holds them."""
    found: Values = {}
    for given, values in vary:
        if (key := plain_key(str(given))) in found:
            raise OptionError(f"{key} is varied twice. Give all of its values in one place.")
        if key in ("trainer.devices", "trainer.num_nodes", "trust_code"):
            raise OptionError(f"All runs of a study have one {key}, so it cannot be varied")
        if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
            raise OptionError(f"vary takes a list of values for {key}, not {values!r}")
        texts = [json.dumps(value, default=_plain) for value in values]
        if not texts:
            raise OptionError(f"{key} has no values to take")
        if (most := Counter(texts).most_common(1)[0])[1] > 1:
            raise OptionError(f"{key} has the value {most[0]} twice. Give it once.")
        found[key] = list(map(json.loads, texts))
    return found


def _plain(value: Any) -> object:
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise OptionError(
        f"vary takes numbers, text, lists and dicts, and not a {type(value).__name__}. "
        "Give a class by its name, as a recipe does."
    )


def nested(subject: Subject, values: Values) -> tuple[Subject, Values]:
    """Turn numbers of training samples into subsets of the largest, so validation stays whole."""
    found = []
    for key, own in values.items():
        if key in (*_SUBSETS, *_SUBSETS.values()):
            own = [_size(key, value) for value in own]
        if key in _SUBSETS:
            subject = subject.varied({key: None if None in own else max(own)})
        found.append((_SUBSETS.get(key, key), own))
    return subject, listed(found)


def sizes_in(values: Values) -> list[Changes]:
    """Return the points of the learning curve, if there is one, from the largest down."""
    key = next((key for key in values if key in _SUBSETS.values()), "")
    return grid({key: sorted(values.get(key, ()), key=lambda size: -(size or math.inf))})


def _size(key: str, value: object) -> int | None:
    if value in (None, "null", "all"):
        return None
    if not re.fullmatch(r"[1-9]\d*", str(value)):
        raise OptionError(f"{key} takes numbers of samples, or `all`, and not {value!r}")
    return int(str(value))


def as_read(changes: Changes, config: RunConfig) -> Changes:
    """Text becomes the number, flag or null that its key reads it as. Other text stays."""
    read = {plain_key(key): value for key, value in dotted(config.resolved({}))}
    return {
        key: read[key]
        if isinstance(value, str) and isinstance(read.get(key, ""), int | float | None)
        else value
        for key, value in changes.items()
    }
