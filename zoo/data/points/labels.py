"""Where a user's scan has its labels, and the classes that their ids stand for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from zoo.data.points.features import attribute
from zoo.data.points.readers.arrays import load_array, read_label
from zoo.data.points.readers.contents import Contents, read_text
from zoo.errors import DataError

IGNORED = -1
LABEL_FOLDER = "labels"
_SUFFIXES = (".label", ".labels", ".seg")
_FIELD = re.compile(r"(scalar_)?(labels?|class|classification|semantic|segment\d*)", re.IGNORECASE)


def find_label_files(scans: Iterable[Path], suffix: str | None) -> dict[Path, Path]:
    """The label file of each scan that has one."""
    owners: dict[Path, Path] = {}
    for scan in scans:
        if (file := _label_file(scan, suffix)) and owners.setdefault(file, scan) != scan:
            raise DataError(
                f"{file} would label both {owners[file]} and {scan}. "
                "Put each scan's labels beside it."
            )
    return {scan: file for file, scan in owners.items()}


def _label_file(scan: Path, suffix: str | None) -> Path | None:
    """Beside the scan, or in a folder "labels" that is beside the scan or beside its folder."""
    beside = [suffix] if suffix else _SUFFIXES
    apart = [suffix] if suffix else [*_SUFFIXES, ".txt", ".npy"]
    places = [(scan.parent, beside), *((up / LABEL_FOLDER, apart) for up in scan.parents[:2])]
    for folder, suffixes in places:
        for file in (folder / (scan.stem + ending) for ending in suffixes):
            if file != scan and file.is_file():
                return file
    if suffix:
        raise DataError(f"{scan} has no labels: {scan.stem + suffix} is not beside it")
    return None


def read_label_file(path: Path) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".label":
        return (read_label(path) & 0xFFFF).astype(np.int64)
    if suffix == ".npy":
        return _whole_numbers(load_array(path).ravel(), path)
    words = re.findall(r"[^\s;\"]+", re.sub(r"#.*|,+(?=\s|$)", "", read_text(path)))
    if words and _FIELD.fullmatch(words[0]):
        del words[0]
    try:
        return _whole_numbers(np.array(words, float), path)
    except ValueError as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{path} must hold one whole number a line: {error}") from error


def label_field(path: Path, contents: Contents, name: str | None) -> str:
    if name is not None:
        return name
    found = [field for field in contents.attributes if _FIELD.fullmatch(field)]
    if len(found) != 1:
        fields = ", ".join(found or contents.attributes) or "none but x, y and z"
        raise DataError(
            f"{path} has {'several fields' if found else 'no field or file'} of labels. "
            f"Set label_field (its fields: {fields}), or label_suffix for a file beside it."
        )
    return found[0]


def read_label_field(path: Path, contents: Contents, name: str) -> np.ndarray:
    values = attribute(path, contents, name)
    if values.ndim != 1:
        raise DataError(
            f"{path}: the field {name!r} has several numbers a point, and a label is one"
        )
    return _whole_numbers(values, path)


def assign_classes(
    ids_by_scan: Mapping[Path, Sequence[int]],
    class_map: Mapping[str, int | Sequence[int]] | None,
    ignore: Sequence[int],
) -> tuple[dict[int, int], tuple[str, ...]]:
    """The class of each id, and the classes' names. Without a map, each id is a class."""
    if class_map is None:
        found = sorted({raw for ids in ids_by_scan.values() for raw in ids} - set(ignore))
        class_map = {str(raw): raw for raw in found}
    if not 2 <= len(class_map) <= 1000:
        raise DataError(
            f"Segmentation needs 2 to 1000 classes, and the labels of {next(iter(ids_by_scan))} "
            f"and the other scans give {len(class_map)}. Check label_field, ignore and class_map."
        )
    class_of = dict.fromkeys(ignore, IGNORED)
    for index, (name, ids) in enumerate(class_map.items()):
        for raw in np.atleast_1d(ids).tolist():
            if not (isinstance(name, str) and isinstance(raw, int)):
                raise DataError(
                    "class_map goes from names to ids, as in {ground: [2]}, "
                    f"not from {name!r} to {ids!r}"
                )
            if class_of.setdefault(raw, index) != index:
                raise DataError(f"The id {raw} of {name!r} is also ignored, or in another class")
    for scan, present in ids_by_scan.items():
        if unknown := sorted(set(present) - set(class_of)):
            raise DataError(f"{scan} has the ids {unknown[:20]}. Add them to class_map or ignore.")
    return class_of, tuple(class_map)


def _whole_numbers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind not in "fiub":
        raise DataError(f"{path}: labels must be whole numbers, not {values.dtype}")
    if values.dtype.kind == "f":
        wrong = ~np.isfinite(values) | (values != values.round())
        if wrong.any():
            raise DataError(f"{path}: labels must be whole numbers, and one is {values[wrong][0]}")
    return values.astype(np.int64)
