"""LAS and LAZ with predictions as extra dimensions. A LAS input keeps every byte of its points."""

import copy
import json
import math
import struct
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from zoo.data.points.readers.las import las_records
from zoo.errors import DataError
from zoo.serving.predicting.points.columns import (
    Columns,
    beside,
    flat,
    free_name,
    numbers_only,
    plain_names,
)
from zoo.serving.predicting.points.sources import Source

_EXTRA_BYTES = ("LASF_Spec", 4)
_OF_THE_COMPRESSION = ("laszip encoded", "copc")
"""Records that describe where the input's bytes lie, and are wrong for any other file."""
_NAME_LENGTH, _MIN_AND_MAX = 31, 0b110


def require_writable(source: Source, codes: np.ndarray | None) -> None:
    """Asked before the prediction, which may take minutes."""
    if not (find_spec("laspy") and find_spec("lazrs")):
        raise DataError("Writing LAS needs laspy: pip install 'continuum-zoo[formats]'")
    header = source.header
    if not header and not all(np.isfinite(part.pos).all() for _, part in source.chunks()):
        raise DataError(
            f"{source.path} has points with NaN, which LAS cannot hold. Use --format ply."
        )
    if (
        header
        and header.start_of_waveform_data_packet_record
        and header.global_encoding.waveform_data_packets_internal
    ):
        raise DataError(
            f"{source.path} holds waveforms, which a copy would lose. Use --format npy or ply."
        )
    most = 31 if header and header.point_format.id < 6 else 255
    if codes is not None and not 0 <= codes.min() <= codes.max() <= most:
        raise DataError(
            f"The classification field of {source.path} holds 0 to {most}, and the model's ids go "
            f"from {codes.min()} to {codes.max()}. Without --classify they are in label_id."
        )


def write_las(
    path: Path,
    source: Source,
    table: pd.DataFrame,
    legend: Mapping[str, int] | None,
    codes: np.ndarray | None,
) -> None:
    import laspy

    if source.header:
        header, chunks = copy.deepcopy(source.header), las_records(source.path)
        records, extended = _records_of(source)
    else:
        header, chunks = _converted(source)
        records, extended = [], []
    taken = list(header.point_format.dimension_names)
    added = beside(taken, table)
    if codes is not None:
        original = free_name("original_classification", taken, "_")
        added[original] = np.broadcast_to(np.uint8(0), len(table))
    added = dict(
        zip(plain_names([*taken, *added], _NAME_LENGTH)[len(taken) :], added.values(), strict=True)
    )
    header.add_extra_dims([laspy.ExtraBytesParams(name, v.dtype) for name, v in added.items()])
    if legend:
        text = json.dumps({"version": 1, "label_id": dict(legend)}).encode()
        records.append(laspy.VLR("continuum-zoo", 1, "Names of the predicted classes", text))
    header.vlrs[:] = _with_descriptors(records, header)
    if header.version.minor == 0:  # which laspy cannot write, and 1.1 lays out alike
        header.version = laspy.header.Version(1, 1)

    with laspy.open(path, "w", header=header, encoding_errors="ignore") as writer:
        start = 0
        for points in chunks:
            rows = slice(start, start := start + len(points))
            longer = laspy.PackedPointRecord.zeros(len(points), header.point_format)
            _bytes(longer)[:, : points.array.itemsize] = _bytes(points)
            for name, values in added.items():
                longer[name] = values[rows]
            if codes is not None:
                old, best = np.array(points["classification"]), table["label"].iloc[rows].cat.codes
                longer[list(added)[-1]] = old
                longer["classification"] = np.where(best < 0, old, codes[best]).astype(np.uint8)
            writer.write_points(longer)
        if extended:
            writer.write_evlrs(laspy.vlrs.vlrlist.VLRList(extended))


def _bytes(points: Any) -> np.ndarray:
    return points.array.view(np.uint8).reshape(len(points), -1)


def _records_of(source: Source) -> tuple[list, list]:
    """The VLRs and the EVLRs as they are stored. laspy rewrites those that it understands."""
    header = source.header
    with source.path.open("rb") as file:
        file.seek(94)
        start, _, count = struct.unpack("<HII", file.read(10))
        return (
            list(_stored(file, start, count, "H")),
            list(_stored(file, header.start_of_first_evlr, header.number_of_evlrs, "Q")),
        )


def _stored(file: BinaryIO, start: int, count: int, length_type: str) -> Iterator[Any]:
    import laspy

    layout = struct.Struct(f"<2x16sH{length_type}32s")
    file.seek(start)
    for _ in range(count):
        user, number, length, description = layout.unpack(file.read(layout.size))
        user, description = (
            t.split(b"\0")[0].decode("ascii", "ignore") for t in (user, description)
        )
        body = file.read(length)
        if user not in _OF_THE_COMPRESSION:
            yield laspy.VLR(user, number, description, body)


def _with_descriptors(records: list, header: Any) -> list:
    """The records, with one that describes all extra dimensions: the user's as they were.

    laspy's own forgets their values for "no data", and takes their range from a single point.
    """
    import laspy

    descriptors = header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    for descriptor in descriptors:
        if descriptor.data_type:  # for untyped bytes, the options are their number
            descriptor.options &= ~_MIN_AND_MAX
    body = b"".join(map(bytes, descriptors))
    others = []
    for record in records:
        if (record.user_id, record.record_id) != _EXTRA_BYTES:
            others.append(record)
        elif (old := record.record_data)[4:36].split(b"\0")[0] == descriptors[0].name:  # in use
            body = old + body[len(old) :]
    return [*others, laspy.VLR(*_EXTRA_BYTES, "Extra Bytes Record", body)]


def _converted(source: Source) -> tuple[Any, Iterator[Any]]:
    """Another format's points. An attribute has LAS's own field of its name, if it fits there."""
    import laspy

    columns = numbers_only(source, flat(source.whole()))
    pos = np.column_stack([columns.pop(axis) for axis in "xyz"]).astype(np.float64)
    header = laspy.LasHeader(version="1.4", point_format=7 if "red" in columns else 6)
    header.offsets = np.floor(pos.min(0))
    reach = max((pos - header.offsets).max(), 1)
    header.scales = np.full(3, 10.0 ** math.ceil(math.log10(reach / 2e9)))
    standard = {field.name: field for field in header.point_format.dimensions}
    fields: Columns = {}
    extras: Columns = {}
    for name, values in columns.items():
        if name.lower() in standard and _fits(values, standard[name.lower()]):
            fields[name.lower()] = values if name.lower() == "gps_time" else values.astype(int)
        else:
            kind = np.uint8 if values.dtype == bool else values.dtype.newbyteorder("=")
            extras[free_name(name, standard, "file_")] = values.astype(kind)
    extras = dict(zip(plain_names(extras, _NAME_LENGTH), extras.values(), strict=True))
    header.add_extra_dims([laspy.ExtraBytesParams(name, v.dtype) for name, v in extras.items()])
    points = laspy.ScaleAwarePointRecord.zeros(len(pos), header=header)
    for name, values in (dict(zip("xyz", pos.T, strict=True)) | fields | extras).items():
        points[name] = values
    return copy.deepcopy(header), iter([points])


def _fits(values: np.ndarray, field: Any) -> bool:
    is_whole = field.name == "gps_time" or (values == np.floor(values)).all()
    return bool(is_whole and field.min <= values.min() and values.max() <= field.max)
