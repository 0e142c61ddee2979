"""Splits a stage into what the compiler must know, and a table that is read as it runs."""

import math
from typing import NamedTuple

from zoo.kernels.backends.instructions import NONE, RELU, Stage

# The columns of the tables. A home is a slab in memory, and -1 stands for none.
WINDOW, KIND, SOURCE_HOME, OTHER_HOME, KEPT_HOME, ROWS, COLUMNS, INTEGERS = range(8)
W_VAR, B_VAR, W_RATE, B_RATE, OTHER_GAIN, SLOPE, REALS = range(7)


class Form(NamedTuple):
    """Stages of one form share their machine code, whatever their depth and gains."""

    rows: int
    columns: int
    width: int
    """Threads of a slab: the columns, up to a power of two."""
    threads: int
    """Of a block."""
    windows: tuple[tuple[int, ...], ...]
    """The height, width and paddings of each kind of window."""
    kinds: tuple[int, ...]
    """Of activations."""
    shrinks: bool
    """Some values are smaller than the input, and so have zeros below and to the right."""
    homes: int
    """Slabs in memory, for the values that a later instruction than the next reads."""


class Encoded(NamedTuple):
    form: Form
    integers: list[list[int]]
    reals: list[list[float]]
    excess: float
    """The resulting K and T are this many times the true ones."""


def encode(stage: Stage, excess: float, threads: int) -> Encoded:
    """`excess` is that of the stage's input. Gains apply to sums, and ReLU's dual is doubled."""
    steps = stage.instructions
    windows = tuple(sorted({(*step.size, *step.padding) for step in steps}))
    homes, excesses, integers, reals = _homes(stage), [excess], [], []
    for index, step in enumerate(steps):
        window = windows.index((*step.size, *step.padding))
        source = -1 if step.source == index else homes[step.source]
        other = -1 if step.other is None else homes[step.other]
        integers.append([window, step.activation, source, other, homes.get(index, -1), *step.shape])
        w_var, b_var, w_rate, b_rate = map(float, step.gains)
        terms = math.prod(step.size) * excesses[step.source]
        other_gain = step.other_weight / excesses[step.other or 0]
        reals.append([w_var / terms, b_var, w_rate / terms, b_rate, other_gain, step.slope])
        excesses.append(2 if step.activation == RELU else 1)
    rows, columns = stage.shape
    form = Form(
        rows, columns, 1 << (columns - 1).bit_length(), threads, windows,
        kinds=tuple(sorted({step.activation for step in steps})),
        shrinks=any(step.shape != stage.shape for step in steps),
        homes=len(set(homes.values())),
    )  # fmt: skip
    return Encoded(form, integers, reals, excesses[-1])


def activations(stage: Stage) -> int:
    return sum(step.activation != NONE for step in stage.instructions)


def _homes(stage: Stage) -> dict[int, int]:
    """Value i is in registers when instruction i starts, which stores it if it is read again."""
    last_read: dict[int, int] = {}
    for index, step in enumerate(stage.instructions):
        if step.source != index:
            last_read[step.source] = index
        if step.other is not None:
            last_read[step.other] = index
    homes: dict[int, int] = {}
    for value in sorted(last_read):
        taken = {home for earlier, home in homes.items() if last_read[earlier] >= value}
        homes[value] = min(set(range(len(taken) + 1)) - taken)
    return homes
