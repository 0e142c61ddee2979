"""All that is wrong with a table, in one message, so that one more try is enough."""

from collections.abc import Sequence

from datamodules.base import DataError
from datamodules.tabular.columns import Column, option
from datamodules.tabular.numbers import is_missing

SHOWN = 10


class Gaps:
    """The lines that lack a value. A column that is mostly empty is at fault itself instead."""

    def __init__(self, columns: Sequence[Column], labels: Sequence[Column]) -> None:
        """In `labels` only an empty cell is a gap, because NA may be a class."""
        self.lines: set[int] = set()
        self.counts: dict[str, int] = {}
        self.first = ""
        for column in [*columns, *labels]:
            is_gap = (lambda cell: cell == "") if column in labels else is_missing
            if not (marks := set(filter(is_gap, set(column.cells)))):
                continue
            lines = [n for n, cell in zip(column.lines, column.cells, strict=True) if cell in marks]
            if 2 * len(lines) <= len(column.cells):
                self.lines.update(lines)
                self.counts[column.name] = len(lines)
                self.first = self.first or column.first(is_gap)

    def among(self, rows: int) -> str:
        counts = [f"{count:,} in {name!r}" for name, count in self.counts.items()]
        listed = ", ".join(counts[:SHOWN]) + ", ..." * (len(counts) > SHOWN)
        return f"{len(self.lines):,} of {rows:,} lines lack a value ({listed})"

    def fault(self, rows: int) -> str:
        return (
            f"{self.first}. {self.among(rows)}. Fill in the cells, or leave those lines out with "
            "--data.drop_incomplete true."
        )


def refusal(gaps: str, faults: dict[str, str], ignored: list[str], target: str) -> DataError:
    """`faults` are by column. A second --data.ignore replaces the first, so all are listed."""
    lines = list(faults.values())[:SHOWN]
    if len(faults) > SHOWN:
        lines.append(f"{len(faults) - SHOWN:,} more columns have faults.")
    lines += [gaps] if gaps else []
    unwanted = [*ignored, *(name for name in faults if name != target)]
    text = lines[0] if len(lines) == 1 else "\n- ".join(["it has several faults:", *lines])
    if len(unwanted) > max(1, len(ignored)):
        text += f"\nOne option names all columns to leave out: {option('ignore', unwanted)}"
    return DataError(text)
