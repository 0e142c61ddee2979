"""Users' names in pictures: short, distinct, and in a font that has their characters."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise

import matplotlib
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

from zoo.runtime.documents import Keywords

_BUNDLED = "DejaVu Sans"


def font_style(names: Iterable[str]) -> Keywords:
    """Matplotlib's settings for pictures that show these names."""
    families = font_families(names)
    added = families[len(matplotlib.rcParams["font.family"]) :]
    # Journals refuse Type 3. But Type 42 is TrueType, and cannot hold an OpenType font's outlines.
    tables = [get_font(_file_of(family)).get_sfnt_table("maxp") for family in added]
    is_truetype = all(table and table["version"] == (1, 0) for table in tables)
    return {"font.family": families, "pdf.fonttype": 42 if is_truetype else 3}


def font_families(names: Iterable[str]) -> list[str]:
    """The usual family, and after it installed ones for the characters that it may lack."""
    characters = sorted({c for name in names for c in _tidied(name) if not c.isascii()})
    needed = filter(None, map(_family_with, characters))
    return list(dict.fromkeys([*matplotlib.rcParams["font.family"], *needed]))


def labels_of(names: Sequence[str], length: int = 16) -> list[str]:
    """A different label of about `length` characters for each name.

    A long name keeps the part that tells it from the others. One that no installed font can
    draw, or that still equals another, is given its number, as in "#3".
    """
    tidy = [_tidied(name) for name in names]
    ranked = sorted(tidy)
    shared = dict.fromkeys(ranked, 0)
    for pair in pairwise(ranked):
        same = [*(a == b for a, b in zip(*pair, strict=False)), False].index(False)
        shared |= {name: max(shared[name], same) for name in pair}
    short = [_shortened(name, shared[name], length) for name in tidy]
    counts, drawn = Counter(short), [_drawable_part(label) for label in short]
    numbered = [f"#{number} {part}".removesuffix(" …").strip() for number, part in enumerate(drawn)]
    labels = [
        label if label and label == part and counts[label] == 1 else stand_in
        for label, part, stand_in in zip(short, drawn, numbered, strict=True)
    ]
    return labels if len(set(labels)) == len(labels) else numbered


def label_of(name: str, length: int, stand_in: str) -> str:
    """For a name that need not be told from others."""
    label = _shortened(_tidied(name), 0, length)
    return label if _drawable_part(label) == label else stand_in


def key_to(labels: Iterable[str], names: Iterable[str]) -> str:
    """For a caption, which a browser draws: the names that their labels do not spell out."""
    pairs = zip(labels, map(_tidied, names), strict=True)
    entries = [f"“{label}” is “{name}”" for label, name in pairs if label != name]
    return f" {'; '.join(entries)}." if entries else ""


def _tidied(name: str) -> str:
    """On one line, with accents composed, and "?" for a file name's bytes that are no text."""
    return unicodedata.normalize("NFC", " ".join(name.encode(errors="replace").decode().split()))


def _shortened(name: str, shared: int, length: int) -> str:
    """Its first `shared` characters also begin another name."""
    if any(unicodedata.east_asian_width(character) == "W" for character in name):
        length = length * 2 // 3
    if len(name) > length and shared >= length - 2:
        head, earliest = length // 5, shared - length // 3
        word = max(name.rfind(separator, earliest, shared) for separator in " _-/.") + 1
        name = f"{name[:head]}…{name[word or earliest :]}"
    return name if len(name) <= length else name[: length - 1] + "…"


def _drawable_part(label: str) -> str:
    kept = (c for c in label if (c.isprintable() if c.isascii() else _family_with(c)))
    return "".join(kept).strip()


@cache
def _family_with(character: str) -> str | None:
    for family in _families():
        with suppress(OSError, RuntimeError, ValueError):  # matplotlib's list may be out of date
            if get_font(_file_of(family)).get_char_index(ord(character)):
                return family
    return None


@cache
def _file_of(family: str) -> str:
    return findfont(FontProperties(family=[family]), fallback_to_default=False)


def _families() -> list[str]:
    """Sans-serif first. Matplotlib's other own fonts hold formulas' symbols, or only boxes."""
    installed = {
        font.name
        for font in fontManager.ttflist
        if not font.fname.startswith(matplotlib.get_data_path())
        and "lastresort" not in font.name.lower().replace(" ", "")
        and (font.style, font.weight) == ("normal", 400)
    }
    return [_BUNDLED, *sorted(installed, key=lambda name: ("Sans" not in name, name))]
