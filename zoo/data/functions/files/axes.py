"""What each axis of an array means, as one letter an axis.

n: samples, t: time, c: channels, x y z: a grid's axes, p: scattered points, _: an axis of length 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from zoo.data.functions.files.archive import Entry
from zoo.errors import DataError

Shape = tuple[int, ...]

LEGEND = "n: samples, t: time, c: channels, x y z: grid, p: scattered points"
# Where channels and time may lie around the axes of space, "*".
STILL = ("*", "c*", "*c")
MOVING = ("t*", "tc*", "t*c", "ct*", "*t", "c*t", "*tc", "*ct")
# Unless coordinates say so, a long axis is not channels, and a very short one is not a grid's.
MOST_CHANNELS, FEWEST_POINTS = 5, 4


def space_axes(axes: str) -> list[int]:
    """The positions of the axes of space, x first."""
    return sorted((i for i, letter in enumerate(axes) if letter in "xyzp"), key=axes.__getitem__)


def space(entry: Entry) -> Shape:
    return tuple(entry.array.shape[i] for i in space_axes(entry.axes))


def length(entry: Entry, letter: str) -> int:
    return entry.array.shape[entry.axes.index(letter)] if letter in entry.axes else 1


def sample_count(entries: Sequence[Entry]) -> int:
    """The number of samples, which all must agree on. An array with axes but no n is shared."""
    counted = [
        (entry, length(entry, "n") if entry.axes else (*entry.array.shape, 1)[0])
        for entry in map(checked, entries)
        if "n" in (entry.axes or "n")
    ]
    if not counted:
        raise entries[0].error(f"needs an axis n ({LEGEND}).")
    first, count = counted[0]
    for entry, other in counted:
        if other != count:
            raise entry.error(
                f"has {other} samples, but {first} has {count}. Save as many of each or, if "
                f"samples are not the first axis, give the axes, as in {entry.key}:xn."
            )
    return count


def checked(entry: Entry) -> Entry:
    axes, shape = entry.axes, entry.array.shape
    valid = (
        len(axes) == len(shape)
        and set(axes) <= set("ntcxyzp_")
        and all(axes.count(letter) <= 1 for letter in "ntcxyz")
        and all(size == 1 for letter, size in zip(axes, shape, strict=True) if letter == "_")
        and space_axes(axes)
    )
    if axes and not valid:
        raise entry.error(f"cannot have the axes {axes!r}. Give one letter an axis ({LEGEND}).")
    return entry


def readings(entry: Entry, patterns: Sequence[str], lead: str = "n") -> list[Entry]:
    """The entry with each of the axes that it could have, after those of `lead`."""
    if entry.axes:
        return [checked(entry)]
    sizes = entry.array.shape[len(lead) :]
    found = []
    for pattern in patterns:
        dim = sum(size > 1 for size in sizes) - len(pattern) + 1
        if 1 <= dim <= 3:
            letters = iter(pattern.replace("*", "xyz"[:dim]))
            axes = lead + "".join(next(letters) if size > 1 else "_" for size in sizes)
            found.append(replace(entry, axes=axes))
    return found


def only(entry: Entry, found: Sequence[Entry], wanted: str) -> Entry:
    if len(found) > 1:
        raise ambiguous(entry, found)
    if not found:
        raise entry.error(f"does not fit {wanted}. Give its axes after a colon ({LEGEND}).")
    return found[0]


def ambiguous(entry: Entry, found: Sequence[Entry]) -> DataError:
    options = " or ".join(f"{entry.key}:{reading.axes}" for reading in found)
    return entry.error(f"has axes with more than one reading. Name it as {options} ({LEGEND}).")


@dataclass(frozen=True)
class Functions:
    """Arrays on the same points, each with the readings that it allows."""

    entries: Sequence[Entry]
    options: Sequence[list[Entry]]
    known: Shape | None
    """The points' shape, if coordinates give it."""
    dim: int | None
    """The number of axes, if a domain gives it."""

    def spaces(self) -> set[Shape]:
        if self.known:
            return {self.known}
        return set.intersection(*({space(r) for r in found} for found in self.likely()))

    def likely(self) -> list[list[Entry]]:
        if self.dim:
            fitting = [[r for r in found if len(space(r)) == self.dim] for found in self.options]
            return [list(filter(plausible, found)) or found for found in fitting]
        return [
            found if entry.axes else [reading for reading in found if plausible(reading)]
            for entry, found in zip(self.entries, self.options, strict=True)
        ]

    def on(self, shape: Shape) -> list[Entry]:
        for found in self.options:
            refuse_transposed(found, shape)
        return [
            only(entry, [r for r in found if space(r) == shape], f"points of shape {list(shape)}")
            for entry, found in zip(self.entries, self.options, strict=True)
        ]


def refuse_transposed(found: Sequence[Entry], shape: Shape) -> None:
    """NumPy's and MATLAB's meshgrid put y before x."""
    if any(space(reading) == shape for reading in found):
        return
    for reading in found:
        if space(reading) == shape[::-1] and "p" not in reading.axes:
            grid = "xyz"[: len(shape)]
            turned = reading.axes.translate(str.maketrans(grid, grid[::-1]))
            raise reading.error(
                f"does not fit points of shape {list(shape)}, unless its grid's axes are in the "
                f"other order. If so, name it as {reading.key}:{turned}, and the others likewise."
            )


def plausible(reading: Entry) -> bool:
    spare = "_" in reading.axes and "t" not in reading.axes  # Then that is the channel axis.
    channels = 1 if spare else MOST_CHANNELS
    return length(reading, "c") <= channels and min(space(reading)) >= FEWEST_POINTS


def settle(inputs: Functions, targets: Functions) -> tuple[Shape, Shape]:
    """The shapes of the points and the queries: alike if they can be, else of one dimension."""
    pairs = [(ours, theirs) for ours in inputs.spaces() for theirs in targets.spaces()]
    alike = [pair for pair in pairs if pair[0] == pair[1]]
    level = [pair for pair in pairs if len(pair[0]) == len(pair[1])]
    told = all(f.known or f.dim or all(e.axes for e in f.entries) for f in (inputs, targets))
    best = alike or level or (pairs if told or targets.known else [])
    if len(best) == 1:
        return best[0]
    entries = [*inputs.entries, *targets.entries]
    options = [*inputs.options, *targets.options]
    entry, found = max(zip(entries, options, strict=True), key=lambda pair: len(pair[1]))
    if len(found) > 1:
        raise ambiguous(entry, found)
    raise DataError(
        f"{entry.path}: {', '.join(map(str, entries))} do not fit as functions of 1 to 3 variables "
        f"on a grid or on the domain given. Give each one's axes after a colon ({LEGEND})."
    )
