"""The guard against text that a spreadsheet would run as a formula."""

import re

from zoo.data.tables.numbers import is_number

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def inert(text: str) -> str:
    """Return a cell's text, with a ' before it if it starts as a formula and is no number."""
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text
