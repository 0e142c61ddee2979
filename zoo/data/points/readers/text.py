"""Text with a point a line, as scanners' programs, spreadsheets, pandas and R save it."""

import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zoo.data.counters import MIN_ROWS, counting
from zoo.data.points.readers.contents import Contents, column_names, require_all
from zoo.data.tables.cells import Cells
from zoo.data.tables.columns import Column
from zoo.data.tables.decimals import find_decimal
from zoo.data.tables.delimited import SEPARATORS, Delimited, find_separator, read_utf8, split
from zoo.data.tables.numbers import Cell, Decimal, as_text, is_missing, is_number, parse
from zoo.errors import DataError

_COMMENT = rb"[ \t]*+(?://|#(?!N/A|[A-Z/0]+[!?])).*"  # but not a spreadsheet's #DIV/0!
_BLANK = rb"[ \t,;|\"'\x1a\x0c]*+"
_NO_POINT = re.compile(rb"\n(?![\d-])(?:%b|%b)(?=\n)" % (_COMMENT, _BLANK))
_COUNT = re.compile(rb"\n[ \t]*+(\d{1,18}+)[ \t]*+(?=\n)")
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.1")
"""What pandas and R call a column of row names."""
_NUMBERED = re.compile(r"[VX]?\d+")
_UNIT = r"[(\[].*[)\]]"
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}
"""As pandas has them. Other spellings may be labels, such as "Na" or "?"."""
_AXES = {"easting": "x", "northing": "y", "elevation": "z"}
_MAX_PREAMBLE = 100


def read_table(path: Path, columns: Sequence[str] | None) -> Contents:
    text = b""

    def quoted(line: re.Match) -> str:
        """Its number is not the file's, since titles and comments have been taken out."""
        content = next(itertools.islice(io.BytesIO(text), int(line[1]) - 1, None), b"")
        return f"the line {content.decode().rstrip()[:200]!r}"

    try:
        above, text, separator = _points(path)
        values = _values(path, above, Delimited(text, separator), columns)
    except UnicodeError as error:
        raise DataError(f"{path} has no points, since it is not UTF-8 text") from error
    except DataError as error:
        message = re.sub(r"^line (\d+)", quoted, str(error))
        is_named = message.startswith(f"{path} ")
        raise DataError(message if is_named else f"{path}: {message}") from error.__cause__
    return Contents.from_columns(path, values)


def _points(path: Path) -> tuple[list[bytes], bytes, str]:
    """The lines above the first point, those of the points alone, and their separator."""
    text = read_utf8(path, errors="replace")
    above, start, separator = _preamble(path, text)
    text = _NO_POINT.sub(b"", text[start:])
    if above and (count := _COUNT.match(b"\n%b\n" % above[-1])):  # as before each scan of a .pts
        parts = _COUNT.split(b"\n" + text)
        parts[-1] = parts[-1][:-1]  # so that each scan's lines start with their line ends
        for claim, scan in zip([count[1], *parts[1::2]], parts[::2], strict=True):
            require_all(path, scan.count(b"\n"), int(claim))
        text = b"".join([parts[0][1:], *parts[2::2], b"\n"])
    return above, _single_spaced(text) if separator == " " else text, separator


def _single_spaced(text: bytes) -> bytes:
    text = text.replace(b"\t", b" ")
    while len(shorter := text.replace(b"  ", b" ")) < len(text):
        text = shorter
    return text.replace(b" \n", b"\n").replace(b"\n ", b"\n").removeprefix(b" ")


def _split(line: bytes, separator: str) -> list[str]:
    rows = split(_single_spaced(line) if separator == " " else line, separator, strict=False)
    return next((list(map(as_text, row.cells)) for row in rows), [])


def _preamble(path: Path, text: bytes) -> tuple[list[bytes], int, str]:
    """The lines above the first point that are not blank, where it starts, and its separator."""
    above: list[bytes] = []
    stream = io.BytesIO(text)
    filled = (line for line in stream if not re.fullmatch(_BLANK, line[:-1]))
    for line in itertools.islice(filled, _MAX_PREAMBLE):
        start, line = stream.tell() - len(line), line[:-1]
        if not re.match(_COMMENT, line):
            splits = {separator: _split(line, separator) for separator in SEPARATORS + " "}
            if among := [mark for mark, fields in splits.items() if _is_point(fields, mark)]:
                sample = _NO_POINT.sub(b"", text[start : start + 2**16])
                separator = find_separator(sample.decode(errors="ignore").encode(), among)
                below = _split([*sample.split(b"\n", 2), b""][1], separator)
                is_named = any(_names_axes(_headings(other, separator)) for other in above)
                if is_named or not _is_header(splits[separator], below, separator):
                    return above, start, separator
            elif any(_numbers(fields) == 2 and len(fields) <= 3 for fields in splits.values()):
                raise DataError(f"a point needs x, y and z, and {line.decode()!r} has two numbers")
        above.append(line)
    raise DataError(
        f"{path} has no points: none of its first lines holds three numbers. "
        "Save it as UTF-8 text with a point a line."
    )


def _numbers(fields: list[str]) -> int:
    # "1,5 2,5 3,5" has decimal commas, and no number "5 2".
    return sum((is_number(f) and " " not in f) or _special(f) is not None for f in fields)


def _special(cell: Cell) -> float | None:
    return float(cell) if re.fullmatch(r"[+-]?(nan|inf)", as_text(cell), re.I) else None


def _is_point(fields: list[str], separator: str) -> bool:
    """Also one with a missing or spoilt cell: taken for a title, it would shift all the others."""
    numbers = _numbers(fields)
    if len(fields) < 3 or (separator == "\t" and any(map(_holds_point, fields[:3]))):
        return False
    if all(_numbers([field]) or is_missing(field) for field in fields):
        return True
    if separator == " ":  # a title can hold three numbers too, but among more words
        return numbers >= 3 and 2 * numbers > len(fields)
    if separator == "," and any(re.fullmatch(r"\d+\s+\S+", field) for field in fields):
        return numbers >= 3
    return numbers >= 2


def _holds_point(cell: Cell) -> bool:
    """Whether spaces part a point's numbers within what another separator leaves as one cell."""
    return not is_number(cell) and _numbers(as_text(cell).split()) >= 3


def _is_header(fields: list[str], below: list[str], separator: str) -> bool:
    """Whether a line that could be a point names the columns, as pandas' 0, 1, 2 does."""
    if _names_axes(fields):
        return True
    names = list(itertools.dropwhile(_INDEX.fullmatch, fields))
    numbers = list(filter(is_number, names))
    if names[:3] != ["0", "1", "2"] or numbers != [str(at) for at in range(len(numbers))]:
        return False
    if len(numbers) < len(fields) and _numbers(below) > len(numbers):
        return True
    if len(below) == len(fields) + 1 or any(re.search(r"\d[.,]\d", cell) for cell in below[:3]):
        return True
    if separator == " ":
        return False
    raise DataError(
        f"its first line, {separator.join(fields)!r}, may be a point or pandas' column numbers. "
        "Put the names x, y and z above it if it is a point, and in its place if not."
    )


def _values(
    path: Path, above: list[bytes], sheet: Delimited, given: Sequence[str] | None
) -> dict[str, np.ndarray]:
    if not sheet.head:
        raise DataError(f"{path} has no points")
    body = sheet.body(0)
    width = int(body.widths[0])
    if (uneven := body.widths != width).any():
        row = uneven.argmax()
        raise DataError(
            f"line {body.lines[row]} has {body.widths[row]} fields, and the first point {width}. "
            "The file may be cut off or damaged."
        )
    header = _header(above, sheet.separator, width) if given is None else []
    cells = body.columns
    if cells[-1].is_empty and not "".join(header[width - 1 :]):
        cells = cells[:-1]  # a separator ends each line
    columns = [Column(f"column_{at}", it, body.lines, None) for at, it in enumerate(cells)]
    mend = "Save the points without marks for thousands."
    decimal = find_decimal(columns, _may_group, mend=mend)
    if given is None:
        is_quoted = sheet.text.startswith(b'"')
        given = _names(header[: len(cells)], cells, decimal, is_quoted)

    values = {}
    for name, column in zip(column_names(path, len(cells), given), cells, strict=True):
        values[name] = _array(column, decimal)
        if values[name].dtype.kind not in "fiu" and name.lower() in ("x", "y", "z"):
            row = int(column.map(lambda cell: _float(cell, decimal) is None).argmax())
            raise DataError(
                f"line {body.lines[row]} says that {name} is {column[row]!r}, which is no number "
                f"with {decimal!r} as its decimal mark"
            )
    return values


def _may_group(column: Column, mark: Decimal) -> bool:
    """Coordinates often have three decimals. But beside a bare 987, 1.011 may be 1011."""
    values = column.cells.numbers(mark)
    hundreds = np.flatnonzero((np.abs(values) >= 100) & (values == values.round()))
    return any(mark not in as_text(column.cells[row]) for row in hundreds[:100])


def _float(cell: Cell, decimal: Decimal) -> float | None:
    """NaN for a cell that is missing, and None for text."""
    number = _special(cell) or parse(cell, decimal)
    return np.nan if cell in _MISSING else number


def _array(cells: Cells, decimal: Decimal) -> np.ndarray:
    """Integers, floats, booleans or text."""
    if cells.parsed is not None and cells.decimal in (None, decimal):
        return cells.parsed
    if all(_float(cell, decimal) is not None for cell in cells.levels):
        return cells.map(lambda cell: _float(cell, decimal), float)
    if {as_text(cell).lower() for cell in cells.levels} <= {"true", "false"}:
        return cells.map(lambda cell: as_text(cell).lower() == "true")
    return cells.map(lambda cell: "nan" if cell in _MISSING else cell, str)


def _header(above: list[bytes], separator: str, width: int) -> list[str]:
    """The headings, if a line above the points names the axes or the last one names the columns."""
    for line in reversed(above):
        if _names_axes(names := _headings(line, separator)):
            if not 0 <= width - len(names) <= 1:
                raise DataError(f"it names {len(names)} columns, and its points have {width}")
            return names
    if not above or re.match(_COMMENT, above[-1]):
        return []
    names = _split(above[-1], separator)
    return (
        names if len(names) == width or (len(names) == width - 1 and _are_numbered(names)) else []
    )


def _headings(line: bytes, separator: str) -> list[str]:
    """A header may be a comment, and may have another separator than the points."""
    line = re.sub(rb"^(% )?[#/ ]*+([\w ]++: )?", b"", line)  # as in "# columns: x y z"
    splits = [_split(line, mark) for mark in (separator + SEPARATORS).replace(" ", "")]
    splits.append([word for word in _split(line, " ") if not re.fullmatch(_UNIT, word)])
    return next(filter(_names_axes, splits), [])


def _names_axes(headings: list[str]) -> bool:
    return {"x", "y", "z"} <= set(map(_name, headings))


def _are_numbered(headings: list[str]) -> bool:
    return len(headings) >= 3 and all(map(_NUMBERED.fullmatch, headings[:3]))


def _name(heading: str) -> str:
    """An axis without its unit, as in "X (m)". Any other heading stays as it is."""
    bare = re.sub(f"{_UNIT}$", "", heading[:100]).strip().lower()
    return bare if bare in ("x", "y", "z") else _AXES.get(bare, heading)


def _names(header: list[str], cells: list[Cells], decimal: Decimal, is_quoted: bool) -> list[str]:
    """A name for each column: from the header, or x, y and z for the first that are no index."""
    if len(header) == len(cells) - 1:  # R gives its row names no heading
        has_row_names = is_quoted or _are_numbered(header) or _is_index(cells, decimal)
        header = ["", *header] if has_row_names else [*header, ""]
    if header[:1] == ["X"] and _names_axes(header[1:]):  # as R reads such a heading
        header = ["", *header[1:]]
    start = len(list(itertools.takewhile(_INDEX.fullmatch, header)))
    if _names_axes(header):
        names = list(map(_name, header))
    elif header and len(header) - start > 3 and not _are_numbered(header[start:]):
        raise DataError(
            f"the header {', '.join(header)} does not name x, y and z. "
            "Rename them, or name every column with `columns`."
        )
    else:
        names = ["" if _NUMBERED.fullmatch(name) else name for name in header or [""] * len(cells)]
        while len(cells) - start > 3 and _is_index(cells[start:], decimal):
            start += 1
        if len(cells) - start < 3:
            raise DataError(f"it has {len(cells) - start} columns, and a point needs x, y and z")
        names[start : start + 3] = "xyz"
    return [name or f"column_{at}" for at, name in enumerate(names)]


def _is_index(cells: list[Cells], decimal: Decimal) -> bool:
    """Whether the first column numbers or names the points. One that may be x too is refused."""
    first, *following = (_array(column, decimal) for column in cells[:4])
    if len(following) < 3 or any(values.dtype.kind not in "fiu" for values in following):
        return False
    if first.dtype.kind not in "fiu":
        return not _holds_point(cells[0][0]) and not any(map(is_number, cells[0].levels))
    if _has_fractions(first := first[np.isfinite(first)]) or len(first) < 3:
        return False
    is_measured = all(map(_has_fractions, following))
    is_distinct = is_measured and len(np.unique(first)) == len(first)
    starts_counting = first[0] in (0, 1) and (np.diff(first) == 1).all()
    counts = "yes" if starts_counting else counting(first)
    is_integer = len(first) >= MIN_ROWS and first.dtype.kind != "f"
    if is_measured and (counts == "yes" or (is_integer and is_distinct)):
        return True
    if counts != "no" or is_distinct or (is_measured and is_integer):
        raise DataError(
            "its first column holds whole numbers, which may be an index or x. Name the columns in "
            "a header or with `columns`, such as id,x,y,z or x,y,z,label."
        )
    return False


def _has_fractions(values: np.ndarray) -> bool:
    return bool((values > np.floor(values)).any())
