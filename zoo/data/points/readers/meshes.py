"""OFF, OBJ and STL.

trimesh's OFF reader repeats the lines before a comment and accepts missing faces. Its OBJ reader
reorders vertices, which labels beside the file would not follow. Its STL reader refuses a last
newline, and drops a solid that is cut off.
"""

import codecs
import re
from pathlib import Path

import numpy as np

from zoo.data.points.readers.contents import Contents, require_all, require_end, require_room
from zoo.data.points.readers.ragged import (
    Property,
    Ragged,
    line_starts,
    number_lines,
    numbers,
    per_line,
    read_records,
    triangulate,
    whole_numbers,
    word_starts,
)
from zoo.errors import DataError

_AXES, _NORMAL, _COLOUR = ["x", "y", "z"], ["nx", "ny", "nz"], ["red", "green", "blue", "alpha"]
_LONGEST_UNEVEN_VERTEX = 16
_OFF_KEYWORD = re.compile(rb"\s*(?:(ST)?(C)?(N)?(4)?(n)?(?i:OFF)( +BINARY *\n)?)?")
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_STL_HEADER = 84


def read_off(path: Path) -> Contents:
    """Geomview's [ST][C][N][4][n]OFF: texture, colour, normal, a divisor, and a dimension of 3."""
    data = path.read_bytes()
    text = _plain(data)
    keyword = _OFF_KEYWORD.match(
        re.sub(rb"^\s*(?:st)?c?n?off", lambda m: m[0].upper(), text[:4096])
    )
    assert keyword  # all of it is optional
    texture, colour, normal, divisor, dimension, is_binary = map(bool, keyword.groups())
    names = _AXES + ["w"] * divisor + _NORMAL * normal + _COLOUR * colour
    if is_binary:
        body = data[data.index(b"\n", data.index(b"BINARY")) + 1 :]
        vertices, polygons = _binary_off(path, body, len(names) + 2 * texture, dimension)
    else:
        vertices, polygons = _text_off(path, text[keyword.end() :], dimension)
    if vertices.width is None and not colour:  # of colours, the opacity may be left out
        raise DataError(f"{path} is cut off or damaged: its vertices are of unequal length")
    columns = _named(_table(path, vertices), names)
    if divisor:
        weights = columns.pop("w")
        with np.errstate(all="ignore"):
            columns |= {axis: columns[axis] / weights for axis in _AXES}
    return Contents.from_columns(path, columns, triangulate(path, polygons))


def _text_off(path: Path, text: bytes, has_dimension: bool) -> tuple[Ragged, Ragged]:
    counts = re.match(rb"\s*3\s" * has_dimension + rb"\s*(\d+)\s+(\d+).*", text)
    if counts is None:
        raise DataError(f"{path} does not start with OFF and the numbers of vertices and faces")
    vertices, faces = int(counts[1]), int(counts[2])
    require_room(path, vertices, 5)
    require_room(path, faces, 2, "faces")
    text = re.sub(rb"\n\s*\n", b"\n", text[counts.end() :].rstrip())
    starts = np.append(line_starts(text), len(text))
    total = vertices + faces  # the edges may follow
    require_all(path, min(len(starts) - 1, total), total, "vertices and faces")
    rows = number_lines(path, text[starts[vertices] : starts[total]], are_indices=True)
    corners = whole_numbers(path, rows.values[rows.starts], "a face's number of corners")
    _require_faces(path, (corners >= 0) & (corners < rows.lengths))  # a colour may follow them
    return number_lines(path, text[: starts[vertices]]), rows.sliced(1, corners)


def _binary_off(path: Path, data: bytes, width: int, has_dimension: bool) -> tuple[Ragged, Ragged]:
    integer, real = np.dtype(">i4"), np.dtype(">f4")
    *dimension, vertices, faces, _ = np.frombuffer(data, integer, 3 + has_dimension).tolist()
    if dimension not in ([], [3]):
        raise DataError(f"{path} has points of {dimension[0]} dimensions, not 3")
    require_room(path, vertices, 4 * width)
    require_room(path, faces, 8, "faces")
    start = 4 * (3 + has_dimension)
    values = np.frombuffer(data, real, vertices * width, start).astype(np.float32)
    body = np.frombuffer(data, np.uint8)[start + values.nbytes :]
    lists = [Property("corners", integer, integer), Property("colour", real, integer)]
    columns, rest = read_records(path, body, lists, faces, "faces")
    require_end(path, rest)
    polygons = columns.get("corners", Ragged(np.empty(0, int), np.empty(0, int)))
    assert isinstance(polygons, Ragged)
    return Ragged(values, np.full(vertices, width)), polygons


def read_obj(path: Path) -> Contents:
    """A colour that only some vertices have is NaN for the others."""
    text = re.sub(rb"\n +", b"\n", _plain(path.read_bytes()).replace(b"\\\n", b" ")) + b"\n   "
    starts = line_starts(text)
    vertex_text, is_vertex = _statements(text, starts, b"v")
    vertices = number_lines(path, vertex_text)
    table = _table(path, vertices)
    has_colour = vertices.lengths >= 6  # a fourth number alone is a weight
    if has_colour.all() or not has_colour.any():
        columns = _named(table, _AXES + _COLOUR * bool(has_colour[0]))
    else:
        columns = _named(table[:, : vertices.lengths[~has_colour].max()].copy(), _AXES)
        for values in list(columns.values())[3:]:
            values[has_colour] = np.nan
        table[~has_colour, 3:] = np.nan
        columns |= _named(table, _AXES + _COLOUR)

    face_text, is_face = _statements(text, starts, b"f")
    polygons, normals_in_order = _obj_faces(path, face_text, is_vertex.cumsum()[is_face])
    normal_text, is_normal = _statements(text, starts, b"vn")
    if normals_in_order and is_normal.sum() == len(table):
        columns |= zip(_NORMAL, _table(path, number_lines(path, normal_text)).T, strict=False)
    return Contents.from_columns(path, columns, triangulate(path, polygons))


def _statements(text: bytes, starts: np.ndarray, keyword: bytes) -> tuple[bytes, np.ndarray]:
    """The lines that start with the keyword, without it, and which of all lines they are."""
    data = np.frombuffer(text, np.uint8)
    chosen = data[starts + len(keyword) + 1] <= ord(" ")
    for at, letter in enumerate(keyword, 1):
        chosen &= data[starts + at] == letter
    lines = data[np.repeat(chosen, np.diff(starts, append=len(data)))].tobytes()
    return lines.replace(b"\n" + keyword, b"\n" + b" " * len(keyword)), chosen


def _obj_faces(path: Path, text: bytes, vertices_before: np.ndarray) -> tuple[Ragged, bool]:
    """The polygons, and whether each corner that names a normal names that of its own number.

    A corner is vertex/texture/normal. Its numbers count from 1, or back from the last vertex.
    """
    text = text.replace(b"//", b"/0/")
    spaced = text.replace(b"/", b" ")
    values = whole_numbers(path, numbers(path, spaced, are_indices=True), "a face's corner")
    words = word_starts(spaced)
    firsts = np.flatnonzero(np.frombuffer(text, np.uint8)[words] != ord("/"))
    lengths = per_line(words[firsts], line_starts(text))
    _require_faces(path, lengths >= 3)
    corners = values[firsts]
    named = firsts[np.diff(firsts, append=len(values)) == 3]
    corners += np.where(corners < 0, np.repeat(vertices_before, lengths), -1)
    return Ragged(corners, lengths), np.array_equal(values[named], values[named + 2])


def read_stl(path: Path) -> Contents:
    """Binary files too may begin with "solid", so the count of faces decides if it fits."""
    data = path.read_bytes()
    claimed = int.from_bytes(data[_STL_HEADER - 4 : _STL_HEADER], "little")
    end = _STL_HEADER + claimed * _STL_FACE.itemsize
    head = data[:_STL_HEADER].removeprefix(codecs.BOM_UTF8)
    if end > len(data) and head.lstrip().lower().startswith(b"solid") and b"\0" not in head[-4:]:
        return _text_stl(path, data.lower())
    if len(data) < _STL_HEADER:
        raise DataError(f"{path} is cut off, or no STL file: it has no whole header")
    require_all(
        path, min((len(data) - _STL_HEADER) // _STL_FACE.itemsize, claimed), claimed, "faces"
    )
    require_end(path, data[end:], padding=b"\0")
    pos = np.frombuffer(data, _STL_FACE, claimed, _STL_HEADER)["corners"].reshape(-1, 3)
    return Contents(pos, faces=np.arange(len(pos)).reshape(-1, 3))


def _text_stl(path: Path, text: bytes) -> Contents:
    last = text.rfind(b"endsolid")
    if last < 0 or re.search(rb"facet\s+normal", text[last:]):
        raise DataError(f"{path} is cut off: its last solid has no end")
    loops = re.findall(rb"loop\s+(vertex\s[^l]*\s)endloop", text)
    words = b"|".join(loops).replace(b"\n", b" ").replace(b"vertex", b"\n")
    vertices = number_lines(path, words.replace(b"|", b" "))
    lengths = per_line(
        *(np.flatnonzero(np.frombuffer(b"|" + words, np.uint8) == c) for c in b"\n|")
    )
    if not loops:
        raise DataError(f"{path} has no points")
    if len(loops) != text.count(b"endfacet") or vertices.width != 3 or (lengths < 3).any():
        raise DataError(f"{path} is damaged: a facet is no loop of three vertices x, y, z")
    pos = vertices.padded()
    return Contents(pos, faces=triangulate(path, Ragged(np.arange(len(pos)), lengths)))


def _plain(data: bytes) -> bytes:
    """The text without comments, with spaces for tabs, and a newline before every line."""
    text = b"\n" + data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return re.sub(rb"#.*", b"", text.translate(bytes.maketrans(b"\r\t", b"\n ")))


def _table(path: Path, vertices: Ragged) -> np.ndarray:
    if not len(lengths := vertices.lengths):
        raise DataError(f"{path} has no points")
    wrong = (lengths < 3) | ((lengths > _LONGEST_UNEVEN_VERTEX) & (vertices.width is None))
    if wrong.any():
        at = wrong.argmax()
        raise DataError(f"{path} is cut off or damaged: vertex {at + 1} has {lengths[at]} numbers")
    return vertices.padded()


def _named(table: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return {names[i] if i < len(names) else f"column_{i}": row for i, row in enumerate(table.T)}


def _require_faces(path: Path, is_whole: np.ndarray) -> None:
    if not is_whole.all():
        raise DataError(f"{path} is cut off or damaged: face {is_whole.argmin() + 1} lacks corners")
