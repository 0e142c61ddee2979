"""PLY: any elements in any order, with scalars and lists mixed, as text or in either byte order.

trimesh reads only some layouts, and plyfile is under the GPL.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.data.points.readers.contents import (
    Contents,
    require_distinct,
    require_end,
    require_room,
)
from zoo.data.points.readers.ragged import (
    Columns,
    Property,
    Ragged,
    numbers,
    read_records,
    triangulate,
)
from zoo.errors import DataError

PLY_TYPES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2",
    "int": "i4", "uint": "u4", "float": "f4", "double": "f8",
}  # fmt: skip
_SIZED_TYPES = {np.dtype(code).name: code for code in (*PLY_TYPES.values(), "i8", "u8", "f2")}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CORNERS: tuple[str, ...] = ("vertex_indices", "vertex_index")
_WORD = np.dtype(np.float64)


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]


class Header(NamedTuple):
    is_text: bool
    elements: list[Element]
    size: int


def read_ply(path: Path) -> Contents:
    data = np.fromfile(path, np.uint8)
    header = _header(path, data)
    found = _elements(path, header, data)
    vertex = next(element for element in header.elements if element.name == "vertex")
    columns = {}
    for name, kind, _ in vertex.properties:
        column, is_axis = found["vertex"][name], name.lower() in ("x", "y", "z")
        if is_axis and isinstance(column, Ragged) and column.width != 1:
            raise DataError(f"{path} has a list for {name}, where a point needs one number")
        values = column.values if isinstance(column, Ragged) else column
        # Text can hold map coordinates to more digits than the float32 that it declares.
        if header.is_text and not is_axis:
            values = _as_declared(values, kind)
        if not isinstance(column, Ragged):
            columns[name] = values
        elif len(values):
            columns[name] = _attribute(Ragged(values, column.lengths))
    return Contents.from_columns(path, columns, _faces(path, found.get("face", {})))


def mapped_vertices(path: Path) -> dict[str, np.ndarray]:
    """The vertices' columns, left on disk. There are none if the file is text or has lists."""
    data = np.memmap(path, np.uint8, "r")
    header = _header(path, data)
    used = [p for element in header.elements if element.rows for p in element.properties]
    if header.is_text or any(p.length is not None for p in used):
        return {}
    vertex = _elements(path, header, data)["vertex"]
    return {name: column for name, column in vertex.items() if isinstance(column, np.ndarray)}


def _header(path: Path, data: np.ndarray) -> Header:
    first = re.match(rb"(?i)(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r?\n|\r)", data.data)
    # The data may begin with the byte of a newline, so the first line tells how lines end.
    ending = rb"\r" if first and first[1] == b"\r" else rb"\r?\n"
    last = first and re.search(rb"[\r\n][ \t]*end_header[ \t]*" + ending, data.data)
    if not last:
        raise DataError(f"{path} is cut off, or no PLY file: it has no whole header")
    form = None
    elements: list[Element] = []
    for line in bytes(data[: last.start()]).splitlines():
        match line.decode(errors="replace").split():
            case ["format", name, *_] if name.lower() in _BYTE_ORDERS and not elements:
                form = name.lower()
            case ["element", name, count] if form and count.isdecimal():
                elements.append(Element(name.lower(), int(count), []))
            case ["property", "list", length, kind, *name] if form and elements and name:
                kinds = _type(path, kind, form), _type(path, length, form)
                elements[-1].properties.append(Property(" ".join(name), *kinds))
            case ["property", kind, *name] if form and elements and name:
                elements[-1].properties.append(Property(" ".join(name), _type(path, kind, form)))
            case ["format" | "element" | "property", *_] as words:
                raise DataError(f"{path} is damaged at the header line {' '.join(words)[:80]!r}")

    require_distinct(path, [element.name for element in elements])
    for name, rows, properties in elements:
        require_distinct(path, [p.name for p in properties])
        require_room(path, rows, len(properties), _plural(name))
    if not any(name == "vertex" and rows for name, rows, _ in elements):
        raise DataError(f"{path} has no points")
    return Header(form == "ascii", elements, last.end())


def _type(path: Path, name: str, form: str) -> np.dtype:
    if not (code := (PLY_TYPES | _SIZED_TYPES).get(name.lower())):
        raise DataError(f"{path} is damaged: {name[:40]!r} is none of PLY's types")
    return np.dtype(_BYTE_ORDERS[form] + code)


def _elements(path: Path, header: Header, data: np.ndarray) -> dict[str, Columns]:
    body = data[header.size :]
    if header.is_text:  # Its numbers are read as a binary body whose every type is float64.
        body = numbers(path, body.tobytes()).view(np.uint8)
    found = {}
    for name, rows, properties in header.elements:
        if header.is_text:
            properties = [
                Property(p.name, _WORD, None if p.length is None else _WORD) for p in properties
            ]
        found[name], body = read_records(path, body, properties, rows, _plural(name))
    if header.is_text and len(body):
        raise DataError(
            f"{path} is damaged: it has {len(body) // 8:,} more numbers than its header describes"
        )
    require_end(path, body)
    return found


def _as_declared(values: np.ndarray, kind: np.dtype) -> np.ndarray:
    """Numbers that do not fit the type of integers that their header declares stay as they are."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(kind)
    return cast if kind.kind == "f" or (cast == values).all() else values


def _attribute(lists: Ragged) -> np.ndarray:
    """[points, length] if the lists are equally long, and else an array of arrays."""
    if lists.width is None:
        return np.fromiter(np.split(lists.values, lists.starts[1:]), object, len(lists.lengths))
    return lists.values if lists.width == 1 else lists.padded()


def _faces(path: Path, columns: Columns) -> np.ndarray | None:
    lists = {name.lower(): column for name, column in columns.items() if isinstance(column, Ragged)}
    names = [name for name in _CORNERS if name in lists] or list(lists)
    if len(names) > 1 and names[0] != "vertex_indices":
        raise DataError(
            f"{path} has faces with the lists {', '.join(names)}: none is vertex_indices"
        )
    return triangulate(path, lists[names[0]]) if names else None


def _plural(element: str) -> str:
    return "points" if element == "vertex" else f"{element}s"
