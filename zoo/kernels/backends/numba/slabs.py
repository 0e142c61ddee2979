"""The compiled loops of the fused CNTK.

A stride-1 convolution only mixes entries K[p, q] with the same offset q - p. So each offset is a
small image of its own, a *slab*, on which a layer is a box filter and a pointwise dual. One slab
goes through a whole stage while it is in cache, with another pair of images in each lane.

An image's *record* is its pixels by channel, then two numbers a pixel for each activation. A slab
interleaves K and T, inside a margin of zeros. So does a pooled covariance, by pairs of pixels.

The loops take the precision of their arrays. Numba renews their cache only when this file changes,
so a change in the code that they inline needs one here too.
"""

from typing import Any

import numpy as np

from zoo.kernels.backends.instructions import NONE, RELU
from zoo.kernels.backends.numba.lanes import Vector, dual, inlined, pixel_record, relu
from zoo.layers.jit import cached_njit
from zoo.layers.simd import LANES, fma, full_like, load, store

_INTEGERS = "source target other rows columns height width pad_y pad_x activation start"
_REALS = "w_var b_var w_rate b_rate other_gain slope"

_ONE_PASS = LANES == 16  # narrower machines lack the registers for a filter and a dual at once

_compiled = cached_njit(nogil=True, error_model="numpy", _nrt=False)


def layer_type(real: np.dtype) -> np.dtype:
    """An instruction. The first three fields are where slabs begin, with -1 for no other.

    Its gains apply to the window's sum, and `start` is where its activation's numbers begin in a
    record.
    """
    return np.dtype([(n, np.intp) for n in _INTEGERS.split()] + [(n, real) for n in _REALS.split()])


@inlined
def _affine(k: Vector, t: Vector, gains: tuple[float, ...]) -> tuple[Vector, Vector]:
    w_var, b_var, w_rate, b_rate = gains
    return fma(k, w_var, b_var), fma(t, w_var, fma(k, w_rate, b_rate))


@inlined
def _sum(array: Any, start: int, step: int, count: int) -> Vector:
    total = load(array, start)
    for index in range(1, count):
        total = total + load(array, start + index * step)
    return total


@inlined
def _column(slabs: Any, at: int, stride: int) -> Vector:
    return load(slabs, at) + load(slabs, at + stride) + load(slabs, at + 2 * stride)


@inlined
def _products(
    left: Any, p: int, right: Any, q: int, shape: Any, size: Any, slabs: Any, frame: Any
) -> None:
    """The images' slab: K is the sum over channels of the pixels' products, and T is 0."""
    (channels, image_rows, image_columns), (at, stride) = shape, frame
    for y in range(size[0]):
        for x in range(size[1]):
            pixel, k = y * image_columns + x, full_like(slabs, 0)
            for channel in range(channels):
                offset = channel * image_rows * image_columns + pixel
                k = fma(load(left, p + offset), load(right, q + offset), k)
            store(slabs, at + y * stride + 2 * x, k)
            store(slabs, at + y * stride + 2 * x + 1, 0)


@inlined
def _begin(
    left: Any, right: Any, dy: int, dx: int, shape: Any, pooled: Any, slabs: Any, frame: Any
) -> None:
    """A stage's first slab: from the images, or from the pooled covariance if there is one."""
    channels, rows, columns = shape
    size = rows - abs(dy), columns - abs(dx)
    p, q = max(-dy, 0) * columns + max(-dx, 0), max(dy, 0) * columns + max(dx, 0)
    if len(pooled):
        for y in range(size[0]):
            for x in range(size[1]):
                pair = 2 * ((p + y * columns + x) * rows * columns + q + y * columns + x)
                store(slabs, frame[0] + y * frame[1] + 2 * x, load(pooled, pair))
                store(slabs, frame[0] + y * frame[1] + 2 * x + 1, load(pooled, pair + 1))
    elif channels == 3:  # as a constant, the loop over colours is unrolled
        _products(left, p, right, q, (3, rows, columns), size, slabs, frame)
    else:
        _products(left, p, right, q, shape, size, slabs, frame)


@inlined
def _clear_edges(slabs: Any, stride: int, rows: int, columns: int, layer: Any) -> None:
    """Zero the source's padding to the right and below, where a larger slab has been."""
    rows, columns = (
        rows + layer.height - 1 - 2 * layer.pad_y,
        columns + layer.width - 1 - 2 * layer.pad_x,
    )
    for x in range(2 * columns, 2 * (columns + layer.pad_x)):
        for y in range(rows + layer.pad_y):
            store(slabs, layer.source + y * stride + x, 0)
    for y in range(rows, rows + layer.pad_y):
        for x in range(2 * columns):
            store(slabs, layer.source + y * stride + x, 0)


@inlined
def _filter_row(slabs: Any, stride: int, y: int, columns: int, layer: Any) -> None:
    """One row of any instruction, up to its activation. Column sums go at the start of `slabs`."""
    at = layer.source + (y - layer.pad_y) * stride - 2 * layer.pad_x
    to, other = layer.target + y * stride, layer.other + y * stride
    gains, width, other_gain = (
        (layer.w_var, layer.b_var, layer.w_rate, layer.b_rate),
        layer.width,
        layer.other_gain,
    )
    for index in range(2 * (columns + width - 1)):
        store(slabs, index, _sum(slabs, at + index, stride, layer.height))
    for x in range(0, 2 * columns, 2):
        k, t = _affine(_sum(slabs, x, 2, width), _sum(slabs, x + 1, 2, width), gains)
        if layer.other >= 0:
            k = fma(load(slabs, other + x), other_gain, k)
            t = fma(load(slabs, other + x + 1), other_gain, t)
        store(slabs, to + x, k)
        store(slabs, to + x + 1, t)


@inlined
def _activate_row(
    slabs: Any, at: int, columns: int, layer: Any, left: Any, p: int, right: Any, q: int, fits: Any
) -> None:
    kind, slope = layer.activation, layer.slope
    for x in range(0, 2 * columns, 2):
        value, gain = dual(kind, slope, load(slabs, at + x), left, p + x, right, q + x, fits)
        store(slabs, at + x, value)
        store(slabs, at + x + 1, gain * load(slabs, at + x + 1))


@_compiled
def fill_record(
    record: Any, shape: Any, layers: Any, fits: Any, before: Any, slabs: Any, frame: Any
) -> None:
    """Add a stage's numbers to the record of LANES images. `before` pairs each with itself.

    The arithmetic is that of `_run`, rounding for rounding, so equal patches have a cosine of 1 at
    any depth.
    """
    _begin(record, record, 0, 0, shape, before, slabs, frame)
    for index in range(len(layers)):
        layer = layers[index]
        _clear_edges(slabs, frame[1], layer.rows, layer.columns, layer)
        for y in range(layer.rows):
            _filter_row(slabs, frame[1], y, layer.columns, layer)
            if layer.activation != NONE:
                at, p = layer.target + y * frame[1], layer.start + 2 * y * layer.columns
                for x in range(0, 2 * layer.columns, 2):
                    first, second = pixel_record(layer.activation, load(slabs, at + x))
                    store(record, p + x, first)
                    store(record, p + x + 1, second)
                _activate_row(slabs, at, layer.columns, layer, record, p, record, p, fits)


@inlined
def _run(
    left: Any, right: Any, dy: int, dx: int, layers: Any, fits: Any, slabs: Any, stride: int
) -> None:
    """Takes the slab at one offset through a stage's instructions."""
    for index in range(len(layers)):
        layer = layers[index]
        rows, columns = layer.rows - abs(dy), layer.columns - abs(dx)
        gains = layer.w_var, layer.b_var, layer.w_rate, layer.b_rate
        is_usual = layer.height == layer.width == 3 and layer.activation == RELU and layer.other < 0
        _clear_edges(slabs, stride, rows, columns, layer)
        for y in range(rows):
            at = layer.source + (y - layer.pad_y) * stride - 2 * layer.pad_x
            to = layer.target + y * stride
            p = layer.start + 2 * ((y + max(-dy, 0)) * layer.columns + max(-dx, 0))
            q = layer.start + 2 * ((y + max(dy, 0)) * layer.columns + max(dx, 0))
            if is_usual:  # the column sums stay in registers
                k0, t0 = _column(slabs, at, stride), _column(slabs, at + 1, stride)
                k1, t1 = _column(slabs, at + 2, stride), _column(slabs, at + 3, stride)
                for x in range(0, 2 * columns, 2):
                    k2, t2 = _column(slabs, at + x + 4, stride), _column(slabs, at + x + 5, stride)
                    k, t = _affine(k0 + k1 + k2, t0 + t1 + t2, gains)
                    if _ONE_PASS:
                        k, t = relu(k, t, left, p + x, right, q + x, fits)
                    store(slabs, to + x, k)
                    store(slabs, to + x + 1, t)
                    k0, t0, k1, t1 = k1, t1, k2, t2
                for x in range(0, 0 if _ONE_PASS else 2 * columns, 2):
                    k, t = load(slabs, to + x), load(slabs, to + x + 1)
                    k, t = relu(k, t, left, p + x, right, q + x, fits)
                    store(slabs, to + x, k)
                    store(slabs, to + x + 1, t)
            else:
                _filter_row(slabs, stride, y, columns, layer)
                if layer.activation != NONE:
                    _activate_row(slabs, to, columns, layer, left, p, right, q, fits)


@inlined
def _pool(slabs: Any, at: int, stride: int, dy: int, dx: int, cells: Any, pooled: Any) -> None:
    """Add a slab into the pooled covariance. `cells` has each pixel's block."""
    count = cells[-1, -1] + 1
    for y in range(cells.shape[0] - abs(dy)):
        ours, theirs = cells[y + max(-dy, 0), max(-dx, 0) :], cells[y + max(dy, 0), max(dx, 0) :]
        for x in range(cells.shape[1] - abs(dx)):
            pair, pixel = 2 * (ours[x] * count + theirs[x]), at + y * stride + 2 * x
            store(pooled, pair, load(pooled, pair) + load(slabs, pixel))
            store(pooled, pair + 1, load(pooled, pair + 1) + load(slabs, pixel + 1))


@inlined
def _total(slabs: Any, at: int, stride: int, rows: int, columns: int, out: Any) -> None:
    """Add a slab's sums of K and of T to out, [2, LANES] in float64."""
    k = t = full_like(slabs, 0)
    for y in range(rows):
        row_k = row_t = full_like(slabs, 0)
        for pixel in range(at + y * stride, at + y * stride + 2 * columns, 2):
            row_k, row_t = row_k + load(slabs, pixel), row_t + load(slabs, pixel + 1)
        k, t = k + row_k, t + row_t
    store(slabs, 0, k)
    store(slabs, 1, t)
    for part in range(2):
        for lane in range(slabs.shape[1]):
            out[part, lane] += slabs[part, lane]


@_compiled
def run_stage(
    lefts: Any, right: Any, shape: Any, layers: Any, fits: Any, before: Any, slabs: Any, frame: Any,
    reach: Any, cells: Any, after: Any, out: Any,
) -> None:  # fmt: skip
    """Run a stage between each of `lefts` and `right`, at all offsets up to `reach`.

    A left record is one image, met by every lane, or has an image for each lane. The slabs are
    added into the pooled covariance `after` if there is one, and otherwise summed into out[i].
    """
    result = layers[-1].target if len(layers) else frame[0]
    rows, columns = cells.shape
    for index in range(len(lefts)):
        for dy in range(-reach[0], reach[0] + 1):
            for dx in range(-reach[1], reach[1] + 1):
                _begin(lefts[index], right, dy, dx, shape, before, slabs, frame)
                _run(lefts[index], right, dy, dx, layers, fits, slabs, frame[1])
                if len(after):
                    _pool(slabs, result, frame[1], dy, dx, cells, after)
                else:
                    _total(slabs, result, frame[1], rows - abs(dy), columns - abs(dx), out[index])
