"""Names of columns and sheets, as a user may type them."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from zoo.data.base import DataError


def plain(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name)).casefold()


def find_name(name: str, known: Sequence[str], kind: str) -> int:
    """The position of a name, forgiving case and spaces where that leaves no doubt."""
    if name in known:
        return known.index(name)
    plains = list(map(plain, known))
    if plains.count(plain(name)) == 1:
        return plains.index(plain(name))
    if nearest := difflib.get_close_matches(plain(name), plains, n=1):
        mend = f"Did you mean {known[plains.index(nearest[0])]!r}?"
    else:
        mend = f"Choose from: {', '.join(known[:30])}{', ...' if known[30:] else '.'}"
    raise DataError(f"there is no {kind} {name!r}. {mend}")
