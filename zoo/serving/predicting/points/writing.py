"""A cloud's own points and attributes, in its order, with a column for each prediction."""

import colorsys
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from zoo.data.points.readers.files import TEXT_SUFFIXES
from zoo.data.points.readers.las import LAS_SUFFIXES
from zoo.data.points.readers.ply import PLY_TYPES
from zoo.saving.spreadsheets import inert
from zoo.serving.predicting.points.columns import beside, flat, numbers_only, plain_names
from zoo.serving.predicting.points.las_output import write_las
from zoo.serving.predicting.points.sources import Source

SUFFIXES = (".ply", ".csv", ".npy", *LAS_SUFFIXES)
_PLY_TYPES = {code: name for name, code in PLY_TYPES.items()}
_COLOURS = ("red", "green", "blue")


def suffix_of(format: str | None, known: Sequence[str]) -> str | None:
    if format is None:
        return None
    if (suffix := f".{format.lower().lstrip('.')}") not in known:
        raise ValueError(f"format must be one of {', '.join(s[1:] for s in known)}, not {format!r}")
    return suffix


def usual_suffix(file: Path) -> str:
    suffix = file.suffix.lower()
    return suffix if suffix in LAS_SUFFIXES else ".csv" if suffix in TEXT_SUFFIXES else ".ply"


def write(
    path: Path,
    source: Source,
    table: pd.DataFrame,
    legend: Mapping[str, int] | None = None,
    codes: np.ndarray | None = None,
) -> None:
    """`legend` has each class's id, and `codes` its number in the classification field of LAS."""
    if path.suffix in LAS_SUFFIXES:
        write_las(path, source, table, legend, codes)
    elif path.suffix == ".ply":
        _write_ply(path, source, table, legend or {})
    else:
        _write_csv(path, source, table)


def _write_csv(path: Path, source: Source, table: pd.DataFrame) -> None:
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        for rows, contents in source.chunks():
            own = flat(contents)
            part = pd.DataFrame(own | beside(own, table.iloc[rows], text=True))
            for name in part.select_dtypes(exclude=["number", "bool"]):
                part[name] = part[name].astype(object).fillna("").astype(str).map(inert)
            header = [inert(name) for name in part.columns] if not rows.start else False
            part.to_csv(file, header=header, index=False, na_rep="nan")


def _write_ply(path: Path, source: Source, table: pd.DataFrame, legend: Mapping[str, int]) -> None:
    faces = None if source.streamed else source.whole().faces
    faces = np.empty((0, 3)) if faces is None else faces
    with path.open("wb") as file:
        for rows, contents in source.chunks():
            own = numbers_only(source, flat(contents))
            columns = own | beside(own, table.iloc[rows])
            if legend and not {name.lower() for name in own} & {*_COLOURS, "rgb"}:
                colours = _palette(len(legend))[table["label"].iloc[rows].cat.codes]
                columns |= dict(zip(_COLOURS, colours.T, strict=True))
            if not rows.start:
                types = dict(
                    zip(plain_names(columns, 255), map(_ply_type, columns.values()), strict=True)
                )
                file.write(_ply_header(source.count, types, len(faces), legend).encode())
            layout = [(name, f"<{kind}") for name, kind in types.items()]
            np.rec.fromarrays(list(columns.values()), dtype=layout).tofile(file)
        triangles = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
        triangles["count"], triangles["corners"] = 3, faces
        triangles.tofile(file)


def _ply_header(points: int, types: dict[str, str], faces: int, legend: Mapping[str, int]) -> str:
    lines = ["ply", "format binary_little_endian 1.0"]
    lines += [f"comment label_id {raw} {json.dumps(name)}" for name, raw in legend.items()]
    lines += [f"element vertex {points}"]
    lines += [f"property {_PLY_TYPES[kind]} {name}" for name, kind in types.items()]
    if faces:
        lines += [f"element face {faces}", "property list uchar int vertex_indices"]
    return "\n".join([*lines, "end_header\n"])


def _ply_type(values: np.ndarray) -> str:
    """PLY has no integers of 64 bits."""
    kind = values.dtype.str[1:]
    return kind if kind in _PLY_TYPES else "u1" if kind == "b1" else "f8"


def _palette(classes: int) -> np.ndarray:
    """Hues a golden angle apart, in three shades, and grey last for a point without a class."""
    shades = ((0.85, 0.95), (0.9, 0.6), (0.45, 0.9))
    colours = [colorsys.hsv_to_rgb(0.6 + at * 0.618034, *shades[at % 3]) for at in range(classes)]
    return (255 * np.array([*colours, (0.5, 0.5, 0.5)])).astype(np.uint8)
