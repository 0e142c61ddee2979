"""Splits a stage into what the compiler must know, and a table that is read as it runs."""

import math
from typing import NamedTuple

from zoo.kernels.backends.instructions import RELU, Instruction, Stage

# The columns of the tables. A home is a slab in memory, and -1 stands for none.
WINDOW, KIND, SOURCE_HOME, OTHER_HOME, KEPT_HOME = range(5)
ROWS, COLUMNS, SCALE_Y, SCALE_X, BY_ENTRY, INTEGERS = range(5, 11)
W_VAR, B_VAR, W_RATE, B_RATE, OTHER_GAIN, SLOPE, EPS, COUPLING, GAIN_RATE, REALS = range(10)


class Form(NamedTuple):
    """Stages of one form share their machine code, whatever their depth and gains."""

    rows: int
    columns: int
    width: int
    """Threads of a slab: the columns, up to a power of two."""
    threads: int
    """Of a block."""
    windows: tuple[tuple[int, ...], ...]
    """Of each kind of window: its height and width, the taps before its centre, and their gaps."""
    kinds: tuple[int, ...]
    """Of activations."""
    shrinks: bool
    """Some values are smaller than the input, and so have zeros below and to the right."""
    homes: int
    """Slabs in memory, for the values that a later instruction than the next reads."""
    scale: tuple[int, ...]
    """The output's pixels lie this far apart, since a stride leaves them in place."""
    steps: tuple[int, ...]
    """Between the offsets that reach the output."""
    has_gains: bool
    """Some activation follows a trained gain or gives a product of means."""
    by_entry: bool
    """Some rates hold between matching pixels only."""

    @property
    def offsets(self) -> int:
        return self.rows * self.columns // math.prod(self.steps)


class Encoded(NamedTuple):
    form: Form
    integers: list[list[int]]
    reals: list[list[float]]
    excess: float
    """The resulting K and T are this many times the true ones."""


def encode(stage: Stage, excess: float, threads: int) -> Encoded:
    """`excess` is that of the stage's input. Gains apply to sums, and ReLU's dual is doubled."""
    steps = stage.instructions
    windows = tuple(sorted({_window(stage, step) for step in steps}))
    homes, excesses, integers, reals = _homes(stage), [excess], [], []
    for index, step in enumerate(steps):
        window = windows.index(_window(stage, step))
        source = -1 if step.source == index else homes[step.source]
        other = -1 if step.other is None else homes[step.other]
        slabs = source, other, homes.get(index, -1)
        integers.append(
            [window, step.activation, *slabs, *_extent(step), *step.scale, step.by_entry]
        )
        w_var, b_var, w_rate, b_rate = map(float, step.gains)
        terms = math.prod(step.size) * excesses[step.source]
        other_gain = step.other_weight / excesses[step.other or 0]
        reals.append([w_var / terms, b_var, w_rate / terms, b_rate, other_gain])
        reals[-1] += [step.slope, step.eps, step.coupling, step.gain_rate]
        excesses.append(2 if step.activation == RELU else 1)
    rows, columns = stage.shape
    form = Form(
        rows, columns, 1 << (columns - 1).bit_length(), threads, windows,
        kinds=tuple(sorted({step.activation for step in steps})),
        shrinks=any(_extent(step) != stage.shape for step in steps),
        homes=len(set(homes.values())),
        scale=stage.output.scale,
        steps=tuple(map(math.gcd, stage.shape, stage.output.scale)),
        has_gains=any(step.gain_rate != 0 or step.coupling != 1 for step in steps),
        by_entry=any(step.by_entry for step in steps),
    )  # fmt: skip
    return Encoded(form, integers, reals, excesses[-1])


def _window(stage: Stage, step: Instruction) -> tuple[int, ...]:
    axes = list(
        zip(step.size, step.padding, step.dilation, stage.value(step.source).scale, strict=True)
    )
    before = (padding[0] // gap for _, padding, gap, _ in axes)
    return *step.size, *before, *(gap * scale if size > 1 else 1 for size, _, gap, scale in axes)


def _extent(step: Instruction) -> tuple[int, ...]:
    """The rows and columns of the stage's input that its result spans."""
    return tuple((n - 1) * scale + 1 for n, scale in zip(step.shape, step.scale, strict=True))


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
