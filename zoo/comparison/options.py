"""What a comparison measures beyond its table."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

MOST_SEEDS, MOST_WIDTHS = 1000, 100


class OptionError(ValueError):
    """An option does not apply to a recipe. It ends the command before anything is trained."""


@dataclass
class Options:
    """The options of `zoo.compare` that have these names."""

    explain: bool = False
    widths: Any = ()
    seeds: int = 1
    iterations: int = 1000
    splits: int = 1
    folds: int | None = None
    subsets: int = 0

    def __post_init__(self) -> None:
        if self.explain not in (True, False):
            raise OptionError(f"explain is True or False, not {self.explain!r}")
        self.seeds = whole_number("seeds is the number of seeds,", self.seeds, MOST_SEEDS)
        self.splits = whole_number("splits is the number of splits,", self.splits, MOST_SEEDS)
        if self.folds is not None:
            self.folds = whole_number("folds is", self.folds, MOST_SEEDS, least=2)
            self.splits = self.splits if self.splits > 1 else self.folds
        self.subsets = whole_number("subsets is the number of subsets,", self.subsets, 20, least=0)
        self.iterations = whole_number("iterations is", self.iterations, 10**6)
        if isinstance(self.widths, str) or not isinstance(self.widths, Iterable):
            raise OptionError(f"widths must be a list, such as [64, 128], not {self.widths!r}")
        self.widths = sorted({whole_number("A width is", width, 10**6) for width in self.widths})
        if len(self.widths) > MOST_WIDTHS:
            raise OptionError(f"Give at most {MOST_WIDTHS} widths, not {len(self.widths):,}")
        if self.iterations != Options.iterations and not self.explain:
            raise OptionError("--iterations limits the fits of --explain, so it needs that too")

    @property
    def halvings(self) -> list[int]:
        """By how much each of the `subsets` is smaller than the whole, from the smallest on."""
        return [2**power for power in range(self.subsets, 0, -1)]

    def chosen(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = {field.name: (getattr(self, field.name), field.default) for field in fields(self)}
        return {name: value for name, (value, usual) in values.items() if value and value != usual}


def whole_number(what: str, value: object, most: int, least: int = 1) -> int:
    """Return a whole number in a range, or refuse it in a message that begins with `what`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise OptionError(f"{what} a whole number from {least} to {most:,}, not {value!r}")
    return int(value)
