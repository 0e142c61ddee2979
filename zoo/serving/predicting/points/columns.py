"""A cloud's attributes and its predictions as named columns, none in the place of another."""

import re
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from zoo.data.points.readers.contents import Contents
from zoo.serving.predicting.points.sources import Source

Columns = dict[str, np.ndarray]


def flat(contents: Contents) -> Columns:
    """x, y, z and the attributes. One of several numbers a point becomes name_0, name_1, ..."""
    columns = dict(zip("xyz", contents.pos.T, strict=True))
    for name, values in contents.attributes.items():
        parts = {name: values}
        if values.ndim > 1:
            parts = {f"{name}_{at}": v for at, v in enumerate(values.reshape(len(values), -1).T)}
        for part, column in parts.items():
            columns[free_name(part, columns, "file_")] = column
    return columns


def beside(taken: Iterable[str], table: pd.DataFrame, text: bool = False) -> Columns:
    """The predictions. One whose name the user's file has too becomes predicted_<name>."""
    names = [name for name in table.columns if text or name != "label"]
    return {free_name(name, taken, "predicted_"): table[name].to_numpy() for name in names}


def free_name(name: str, taken: Iterable[str], prefix: str) -> str:
    taken = {other.lower() for other in taken}
    while name.lower() in taken:
        name = prefix + name
    return name


def plain_names(names: Iterable[str], length: int) -> list[str]:
    """Different words of ASCII, for the headers of binary files."""
    words: list[str] = []
    for name in names:
        word = stem = re.sub(r"[^!-~]", "_", name)[:length] or "_"
        while word in words:
            word = f"{stem[: length - 8]}_{len(words)}" if word == stem else f"_{word}"
        words.append(word)
    return words


def numbers_only(source: Source, columns: Columns) -> Columns:
    if text := [name for name, values in columns.items() if values.dtype.kind not in "fiub"]:
        warnings.warn(f"{source.path}: only CSV holds text, so {text} are left out.", stacklevel=1)
    return {name: values for name, values in columns.items() if name not in text}
