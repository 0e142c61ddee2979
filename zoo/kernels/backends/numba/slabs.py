"""The compiled loops of the fused CNTK.

A convolution only mixes entries K[p, q] with the same offset q - p, which its stride divides. So
each offset is a small image of its own, a *slab*, on which a layer is a box filter and a pointwise
dual. One slab goes through a whole stage while it is in cache, with a pair of images in each lane.

An image's *record* is its pixels by channel, then two numbers a pixel for each activation. A slab
interleaves K and T, inside a margin of zeros. So does a pooled covariance, by pairs of pixels.

A lane's `pair` is its row in `given` and `out`, or -1 if it idles. Those are covariances in
float64, as [2, pairs of images, entries], between matching pixels or between all their pairs.

The loops take the precision of their arrays. Numba renews their cache only when this file changes,
so a change in the code that they inline needs one here too.
"""

from typing import Any

import numpy as np

from zoo.kernels.backends.instructions import CENTRE, NONE, NORM, RELU, SAMPLE_NORM
from zoo.kernels.backends.numba.lanes import Vector, dual, inlined, pixel_record, relu
from zoo.layers.jit import cached_njit
from zoo.layers.simd import LANES, fma, full_like, load, magnitude, sqrt, store

_INTEGERS = (
    "source target other activation start by_entry rows columns source_rows source_columns height "
    "width above below before after step_y step_x gap_y gap_x scale_y scale_x"
)
_REALS = "w_var b_var w_rate b_rate other_gain slope eps coupling gain_rate"

_ONE_PASS = LANES == 16  # AVX2's 16 registers cannot hold a filter and a dual at once

_compiled = cached_njit(nogil=True, error_model="numpy", _nrt=False)


def layer_type(real: np.dtype) -> np.dtype:
    """An instruction. The first three fields are where slabs begin, with -1 for no other.

    Its gains apply to the window's sum, and `start` is where its activation's numbers begin in a
    record. Its steps are the strides, its gaps the dilations, and its scales how many of its pixels
    one pixel of the stage's output spans.
    """
    return np.dtype([(n, np.intp) for n in _INTEGERS.split()] + [(n, real) for n in _REALS.split()])


@inlined
def _affine(k: Vector, t: Vector, gains: tuple[float, ...]) -> tuple[Vector, Vector]:
    w_var, b_var, w_rate, b_rate = gains
    return fma(k, w_var, b_var), fma(t, w_var, fma(k, w_rate, b_rate))


@inlined
def _put(array: Any, at: int, both: tuple[Vector, Vector]) -> None:
    store(array, at, both[0])
    store(array, at + 1, both[1])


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
def _corners(dy: int, dx: int, columns: int) -> tuple[int, int]:
    """The pixels of the two images that a slab's first entry is between."""
    return max(-dy, 0) * columns + max(-dx, 0), max(dy, 0) * columns + max(dx, 0)


@inlined
def _exchange(
    slabs: Any, at: int, stride: int, dy: int, dx: int, shape: Any, pairs: Any, covariances: Any,
    is_read: bool,
) -> None:  # fmt: skip
    """Copy a slab from the covariances of the lanes' pairs, or into them."""
    (rows, columns), (p, q) = shape, _corners(dy, dx, shape[1])
    pitch = 0 if covariances.shape[2] == rows * columns else rows * columns
    for y in range(rows - abs(dy)):
        row, first = at + y * stride, (p + y * columns) * pitch + q + y * columns
        for index in range(2 * (columns - abs(dx)) if is_read else 0):
            store(slabs, row + index, 0)
        for lane, pair in enumerate(pairs):
            for x in range(columns - abs(dx) if pair >= 0 else 0):
                for part in range(2):
                    entry, home = (part, pair, first + x * (pitch + 1)), (row + 2 * x + part, lane)
                    if is_read:
                        slabs[home] = covariances[entry]
                    else:
                        covariances[entry] = slabs[home]


@inlined
def _begin(
    left: Any, right: Any, dy: int, dx: int, shape: Any, pooled: Any, pairs: Any, given: Any,
    slabs: Any, frame: Any,
) -> None:  # fmt: skip
    """A stage's first slab: from the pooled covariance, the given one, or else the images."""
    channels, rows, columns = shape
    size, (p, q) = (rows - abs(dy), columns - abs(dx)), _corners(dy, dx, columns)
    if len(pooled):
        for y in range(size[0]):
            for x in range(size[1]):
                pair = 2 * ((p + y * columns + x) * rows * columns + q + y * columns + x)
                store(slabs, frame[0] + y * frame[1] + 2 * x, load(pooled, pair))
                store(slabs, frame[0] + y * frame[1] + 2 * x + 1, load(pooled, pair + 1))
    elif channels == 0:
        _exchange(slabs, frame[0], frame[1], dy, dx, (rows, columns), pairs, given, True)
    elif channels == 3:  # as a constant, the loop over colours is unrolled
        _products(left, p, right, q, (3, rows, columns), size, slabs, frame)
    else:
        _products(left, p, right, q, shape, size, slabs, frame)


@inlined
def _clear_edges(slabs: Any, stride: int, dy: int, dx: int, layer: Any) -> None:
    """Zero the source's padding to the right and below, where a larger slab has been."""
    rows = layer.source_rows - abs(dy) * layer.step_y
    columns = layer.source_columns - abs(dx) * layer.step_x
    for x in range(2 * columns, 2 * (columns + layer.after)):
        for y in range(rows + layer.below):
            store(slabs, layer.source + y * stride + x, 0)
    for y in range(rows, rows + layer.below):
        for x in range(2 * columns):
            store(slabs, layer.source + y * stride + x, 0)


@inlined
def _side(layer: Any) -> int:
    """That of a square window without a stride or a dilation, and 0 for any other."""
    is_dense = layer.step_y == layer.step_x == layer.gap_y == layer.gap_x == 1
    return layer.width if is_dense and layer.height == layer.width else 0


@inlined
def _filter_row(
    slabs: Any, stride: int, y: int, columns: int, layer: Any, side: int, gains: Any
) -> None:
    """One row of any instruction, up to its activation. Every branch adds in the same order."""
    at = layer.source + (y * layer.step_y - layer.above) * stride - 2 * layer.before
    to = layer.target + y * stride
    if side == 3:  # the column sums stay in registers
        k0, t0 = _column(slabs, at, stride), _column(slabs, at + 1, stride)
        k1, t1 = _column(slabs, at + 2, stride), _column(slabs, at + 3, stride)
        for x in range(0, 2 * columns, 2):
            k2, t2 = _column(slabs, at + x + 4, stride), _column(slabs, at + x + 5, stride)
            _put(slabs, to + x, _affine(k0 + k1 + k2, t0 + t1 + t2, gains))
            k0, t0, k1, t1 = k1, t1, k2, t2
    elif side == 1:
        for x in range(0, 2 * columns, 2):
            _put(slabs, to + x, _affine(load(slabs, at + x), load(slabs, at + x + 1), gains))
    else:  # they go at the start of `slabs`
        width, step, gap = layer.width, layer.step_x, layer.gap_x
        height, pitch = layer.height, stride * layer.gap_y
        for index in range(2 * ((columns - 1) * step + (width - 1) * gap + 1)):
            store(slabs, index, _sum(slabs, at + index, pitch, height))
        for x in range(0, 2 * columns, 2):
            k, t = _sum(slabs, x * step, 2 * gap, width), _sum(slabs, x * step + 1, 2 * gap, width)
            _put(slabs, to + x, _affine(k, t, gains))
    other, other_gain = layer.other + y * stride, layer.other_gain
    for x in range(2 * columns if layer.other >= 0 else 0):
        store(slabs, to + x, fma(load(slabs, other + x), other_gain, load(slabs, to + x)))


@inlined
def _activate_row(
    slabs: Any, at: int, columns: int, layer: Any, rate: float, left: Any, p: int, right: Any,
    q: int, fits: Any,
) -> None:  # fmt: skip
    """`rate` is that of the gain's term. The common kinds have loops of their own, for speed."""
    kind, a, eps, coupling = layer.activation, layer.slope, layer.eps, layer.coupling
    if kind == RELU and coupling == 0:
        for x in range(0, 2 * columns, 2):
            _put(slabs, at + x, (load(left, p + x) * load(right, q + x) * (1 / np.pi), 0))
    elif kind == RELU and rate == 0:
        for x in range(0, 2 * columns, 2):
            k, t = load(slabs, at + x), load(slabs, at + x + 1)
            _put(slabs, at + x, relu(k, t, left, p + x, right, q + x, fits))
    elif kind == RELU:
        for x in range(0, 2 * columns, 2):
            k, t = load(slabs, at + x), load(slabs, at + x + 1)
            k, t = relu(k, fma(k, -rate, t), left, p + x, right, q + x, fits)
            _put(slabs, at + x, (k, fma(k, rate, t)))
    elif kind in (NORM, SAMPLE_NORM):
        for x in range(0, 2 * columns, 2):
            both = load(left, p + x) * load(right, q + x)
            _put(slabs, at + x, (load(slabs, at + x) * both, load(slabs, at + x + 1) * both))
    elif kind != NONE:
        for x in range(0, 2 * columns, 2):
            k, t = load(slabs, at + x) * coupling, load(slabs, at + x + 1) * coupling
            value, slope, gained = dual(kind, a, eps, k, left, p + x, right, q + x, fits)
            t = slope * t if rate == 0 else fma(slope, fma(k, -rate, t), gained * rate)
            _put(slabs, at + x, (value, t))


@inlined
def _image_mean(slabs: Any, stride: int, layer: Any) -> Vector:
    """Of the variances in the instruction's result, or for CENTRE of their roots."""
    total = full_like(slabs, 0)
    for y in range(layer.rows):
        row = full_like(slabs, 0)
        for x in range(0, 2 * layer.columns, 2):
            variance = magnitude(load(slabs, layer.target + y * stride + x))
            row = row + (sqrt(variance) if layer.activation == CENTRE else variance)
        total = total + row
    return total / (layer.rows * layer.columns)


@_compiled
def fill_record(
    record: Any, shape: Any, layers: Any, fits: Any, before: Any, slabs: Any, frame: Any,
    pairs: Any, given: Any,
) -> None:  # fmt: skip
    """Add a stage's numbers to the record of LANES images, each of which is paired with itself.

    The arithmetic is that of `_run`, rounding for rounding, so equal patches have a cosine of 1 at
    any depth.
    """
    _begin(record, record, 0, 0, shape, before, pairs, given, slabs, frame)
    stride = frame[1]
    for layer in layers:
        gains = layer.w_var, layer.b_var, layer.w_rate, layer.b_rate
        _clear_edges(slabs, stride, 0, 0, layer)
        for y in range(layer.rows):
            _filter_row(slabs, stride, y, layer.columns, layer, _side(layer), gains)
        mean = _image_mean(slabs, stride, layer) if layer.activation > NORM else full_like(slabs, 0)
        for y in range(0 if layer.activation == NONE else layer.rows):
            at, p = layer.target + y * stride, layer.start + 2 * y * layer.columns
            for x in range(0, 2 * layer.columns, 2):
                variance = load(slabs, at + x)
                _put(record, p + x, pixel_record(layer.activation, layer.eps, variance, mean))
            _activate_row(slabs, at, layer.columns, layer, 0, record, p, record, p, fits)


@inlined
def _run(
    left: Any, right: Any, offset: Any, layers: Any, fits: Any, slabs: Any, stride: int
) -> None:
    """Take a slab through a stage's instructions. Its offset is in pixels of their output."""
    for index in range(len(layers)):
        layer = layers[index]
        dy, dx, side = offset[0] * layer.scale_y, offset[1] * layer.scale_x, _side(layer)
        rows, columns = layer.rows - abs(dy), layer.columns - abs(dx)
        gains, rate = (layer.w_var, layer.b_var, layer.w_rate, layer.b_rate), layer.gain_rate
        if layer.by_entry and (dy != 0 or dx != 0):
            rate = rate - rate
            gains = layer.w_var, layer.b_var, rate, rate
        is_usual = side == 3 and layer.activation == RELU and layer.other < 0
        is_usual = is_usual and rate == 0 and layer.coupling == 1
        _clear_edges(slabs, stride, dy, dx, layer)
        p, q = _corners(dy, dx, layer.columns)
        p, q, pitch = layer.start + 2 * p, layer.start + 2 * q, 2 * layer.columns
        at, to = layer.source - layer.above * stride - 2 * layer.before, layer.target
        for y in range(rows):
            if is_usual:
                _usual_row(slabs, at, to, stride, columns, gains, left, p, right, q, fits)
            else:
                _filter_row(slabs, stride, y, columns, layer, side, gains)
                _activate_row(slabs, to, columns, layer, rate, left, p, right, q, fits)
            at, to, p, q = at + stride, to + stride, p + pitch, q + pitch


@inlined
def _usual_row(
    slabs: Any, at: int, to: int, stride: int, columns: int, gains: Any, left: Any, p: int,
    right: Any, q: int, fits: Any,
) -> None:  # fmt: skip
    """A 3x3 filter and a ReLU."""
    k0, t0 = _column(slabs, at, stride), _column(slabs, at + 1, stride)
    k1, t1 = _column(slabs, at + 2, stride), _column(slabs, at + 3, stride)
    for x in range(0, 2 * columns, 2):
        k2, t2 = _column(slabs, at + x + 4, stride), _column(slabs, at + x + 5, stride)
        k, t = _affine(k0 + k1 + k2, t0 + t1 + t2, gains)
        _put(slabs, to + x, relu(k, t, left, p + x, right, q + x, fits) if _ONE_PASS else (k, t))
        k0, t0, k1, t1 = k1, t1, k2, t2
    for x in range(0, 0 if _ONE_PASS else 2 * columns, 2):
        k, t = load(slabs, to + x), load(slabs, to + x + 1)
        _put(slabs, to + x, relu(k, t, left, p + x, right, q + x, fits))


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
def _total(slabs: Any, at: int, stride: int, rows: int, columns: int, pairs: Any, out: Any) -> None:
    """Add a slab's sums of K and of T to the one entry of the lanes' pairs."""
    k = t = full_like(slabs, 0)
    for y in range(rows):
        row_k = row_t = full_like(slabs, 0)
        for pixel in range(at + y * stride, at + y * stride + 2 * columns, 2):
            row_k, row_t = row_k + load(slabs, pixel), row_t + load(slabs, pixel + 1)
        k, t = k + row_k, t + row_t
    store(slabs, 0, k)
    store(slabs, 1, t)
    for lane, pair in enumerate(pairs):
        if pair >= 0:
            out[0, pair, 0] += slabs[0, lane]
            out[1, pair, 0] += slabs[1, lane]


@_compiled
def run_stage(
    lefts: Any, right: Any, shape: Any, layers: Any, fits: Any, before: Any, slabs: Any, frame: Any,
    reach: Any, scale: Any, cells: Any, after: Any, pairs: Any, given: Any, out: Any,
) -> None:  # fmt: skip
    """Run a stage between each of `lefts` and `right`, at all offsets of its output up to `reach`.

    A left record is one image, met by every lane, or has an image for each lane. The slabs are
    added into the pooled covariance `after` if there is one, and otherwise go to `out`. `scale` is
    the product of the stage's strides.
    """
    result = layers[-1].target if len(layers) else frame[0]
    rows, columns = cells.shape
    for index in range(len(lefts)):
        left, lanes = lefts[index], pairs[index]
        for dy in range(-reach[0], reach[0] + 1):
            for dx in range(-reach[1], reach[1] + 1):
                far_y, far_x = dy * scale[0], dx * scale[1]
                _begin(left, right, far_y, far_x, shape, before, lanes, given, slabs, frame)
                _run(left, right, (dy, dx), layers, fits, slabs, frame[1])
                if len(after):
                    _pool(slabs, result, frame[1], dy, dx, cells, after)
                elif out.shape[2] == 1:
                    _total(slabs, result, frame[1], rows - abs(dy), columns - abs(dx), lanes, out)
                else:
                    _exchange(slabs, result, frame[1], dy, dx, cells.shape, lanes, out, False)
