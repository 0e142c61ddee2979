"""The tables as CSV, LaTeX and Markdown."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from zoo.report.results import Columns, Results
from zoo.report.table import Sheet, columns_of, printable, sheets
from zoo.runtime import atomic
from zoo.saving.spreadsheets import inert

_LATEX = str.maketrans(
    {
        **{sign: rf"\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\ they would be its arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "\N{MULTIPLICATION SIGN}": r"$\times$",
        '"': r"\texttt{\char34}",  # the usual font has a closing quote in its place
        "`": r"\textasciigrave{}",
    }
)
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"
_MOST_LINES = 45
"""Of a table that fits on a page."""
_MOST_LETTERS = 400
"""Of a cell. TeX stops at a line that is wider than about 3,000."""


def write_tables(results: Results, names: Sequence[str], folder: Path) -> None:
    """`names` are those of the recipes' folders."""
    for name, table in {"results": results.rows, **results.studies}.items():
        atomic.replace(folder / f"{name}.csv", as_csv(table))
    for name, section in zip(names, results.sections, strict=True):
        for sheet in sheets(section) if section.rows else ():
            atomic.replace(folder / f"{name}-{sheet.name}.tex", as_latex(sheet))


def as_csv(rows: Sequence[Columns]) -> str:
    columns = columns_of(rows)
    lines: list[Sequence[object]] = [
        columns,
        *([row.get(name) for name in columns] for row in rows),
    ]
    csv.writer(text := io.StringIO()).writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def as_latex(sheet: Sheet) -> str:
    """A `tabular` for booktabs and graphicx, to be `\\input` in a table of the user's own.

    It shrinks if it is wider than the line, where LaTeX would let it run off the page. One that is
    longer than a page is a `longtable` instead, which goes into the text itself.
    """
    cells = [list(map(_heading, sheet.lines[0])), *_cells(sheet, _escaped, r"\textbf{{{}}}")[1:]]
    header, *body = (" & ".join(line) + r" \\" for line in cells)
    caption = f"% {' '.join(printable(sheet.caption).split())}"
    columns = "l" * sheet.texts + "r" * (len(cells[0]) - sheet.texts)
    if sheet.texts == len(cells[0]) > 1:  # it ends with sentences, which wrap
        columns = columns[:-1] + r"p{0.5\linewidth}"
    if len(body) > _MOST_LINES:
        head = r"\toprule", header, r"\midrule\endhead"
        begin = rf"{{\footnotesize\setlength{{\tabcolsep}}{{3pt}}\begin{{longtable}}{{{columns}}}"
        return "\n".join([caption, begin, *head, *body, r"\bottomrule", r"\end{longtable}}", ""])
    lines = [
        caption,
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def as_markdown(sheet: Sheet) -> str:
    """Return a table as GitHub reads it, and its caption."""
    header, *body = _cells(sheet, markdown_text, "**{}**")
    rule = [":--"] * sheet.texts + ["--:"] * (len(header) - sheet.texts)
    lines = (f"| {' | '.join(line)} |" for line in (header, rule, *body))
    return "\n".join([*lines, "", markdown_text(sheet.caption)])


def markdown_text(text: str) -> str:
    """Return a text in which Markdown finds no markup."""
    return re.sub(
        r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text).strip()
    )


def _cells(sheet: Sheet, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    cells = [list(map(escape, line)) for line in sheet.lines]
    for line, column in sheet.bold:
        cells[line][column] = cells[line][column] and bold.format(cells[line][column])
    return cells


def _cell(value: object) -> object:
    if isinstance(value, list):
        return "[" + ", ".join(map(str, value)) + "]"
    if isinstance(value, str):
        return inert(value)
    return None if isinstance(value, float) and math.isnan(value) else value


def _heading(text: str) -> str:
    """A long one takes two lines."""
    first, *rest = map(_escaped, text.split(maxsplit=1))
    return rf"\shortstack[r]{{{first}\\{rest[0]}}}" if rest and len(text) > 11 else _escaped(text)


def _escaped(text: str) -> str:
    text = text[:_MOST_LETTERS] + "…" * (len(text) > _MOST_LETTERS)
    text = " ".join(unicodedata.normalize("NFC", printable(text)).split()).translate(_LATEX)
    text = re.sub(
        r"(?<=[-'])(?=[-'])", "{}", re.sub(r"(^|(?<= ))-(?=\d)", "$-$", text)
    )  # ligatures
    return re.sub(r"[^\x00-\x7f]", lambda found: _letter(found[0]), text)


def _letter(letter: str) -> str:
    """pdfLaTeX stops at most that are not Latin, so it gets their code points."""
    base, *accents = list(unicodedata.normalize("NFD", letter))
    is_accented = base.isascii() and ord(letter) < 0x180 and set(accents) <= set(_ACCENTS)
    if is_accented or letter in "ßæÆøØœŒłŁ…“”":
        return letter
    return rf"\ifdefined\Umathcode {letter}\else{{[U+{ord(letter):04X}]}}\fi{{}}"
