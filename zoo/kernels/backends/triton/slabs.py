"""The Triton kernels of the fused CNTK.

A stride-1 convolution only mixes entries K[p, q] with the same offset q - p. Here offsets wrap
around the image, so that each *slab* is as large as the image and no thread idles. It holds up to
four true offsets, and a window stops at the *seams* between them.

A thread has one column of a slab in registers, as a tuple with a tensor for each row, from the
start of a stage to its end. Sums down a column are plain additions, and sums along a row are warp
shuffles. Every sum has a fixed order.

An image's *record* is a plane for each channel, then one for each activation. A plane has its rows
twice over, so that reading them needs no wrap.
"""

# Tuples grow as the compiler unrolls the loops.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from zoo.kernels.backends import instructions
from zoo.kernels.backends.triton import duals, encoding

# With these left general, the code that the self-check ran is the code that every tile runs.
_SIZES = ["record_size", "start", "channels", "depth", "count", "offsets"]


@triton.jit(do_not_specialize=_SIZES)
def run_stage(
    lefts: tl.tensor, rights: tl.tensor, pairs: tl.tensor, record_size: int, start: int,
    channels: int, integers: tl.tensor, reals: tl.tensor, depth: int, count: int, offsets: int,
    before: tl.tensor, homes: tl.tensor, after: tl.tensor, totals: tl.tensor, form: tl.constexpr,
) -> None:  # fmt: skip
    """Take `count` slabs, the first `offsets` of each of `pairs` of records, through a stage.

    They start from the images, or from `before` if there is one. They end in `after`, or summed in
    `totals`. With neither, each image meets itself at offset zero, and its planes from `start` on
    are written. That is the same arithmetic, so equal patches have a cosine of 1 at any depth.
    """
    lane = tl.arange(0, form.threads)
    slab = tl.program_id(0) * (form.threads // form.width) + lane // form.width
    # Spare threads repeat the work of real ones, so loads and stores need no mask.
    slab, x = tl.minimum(slab, count - 1), tl.minimum(lane % form.width, form.columns - 1)
    pair, dy, dx = slab // offsets, slab % offsets // form.columns, slab % offsets % form.columns
    seam, their_x = form.rows - dy, (x + dx) % form.columns
    left = lefts + tl.load(pairs + 2 * pair) * record_size + x
    right = rights + tl.load(pairs + 2 * pair + 1) * record_size + dy * form.columns + their_x
    size: tl.constexpr = 2 * form.rows * form.columns  # of a plane, and of a slab's K and T
    at = slab.to(tl.int64) * size
    writes: tl.constexpr = after is None and totals is None

    if before is None:
        k, t = _products(left, right, channels, form)
    else:
        k, t = _load(before + at + x, form)
    left, right = left + start, right + start
    for index in range(depth):
        codes, gains = integers + index * encoding.INTEGERS, reals + index * encoding.REALS
        if form.homes > 0:
            home = homes + at * form.homes + x
            if tl.load(codes + encoding.KEPT_HOME) >= 0:
                tl.debug_barrier()
                _store(home + tl.load(codes + encoding.KEPT_HOME) * size, k, t, form)
                tl.debug_barrier()
            if tl.load(codes + encoding.SOURCE_HOME) >= 0:
                k, t = _load(home + tl.load(codes + encoding.SOURCE_HOME) * size, form)
        for window in tl.static_range(len(form.windows)):
            if len(form.windows) == 1 or tl.load(codes + encoding.WINDOW) == window:
                k = _window_sum(k, seam, x, their_x, window, form)
                t = _window_sum(t, seam, x, their_x, window, form)
        k, t = _affine(k, t, gains, form)
        if form.homes > 0 and tl.load(codes + encoding.OTHER_HOME) >= 0:
            other_k, other_t = _load(home + tl.load(codes + encoding.OTHER_HOME) * size, form)
            k = _add(k, other_k, tl.load(gains + encoding.OTHER_GAIN), form)
            t = _add(t, other_t, tl.load(gains + encoding.OTHER_GAIN), form)
        if form.shrinks:
            fits = tl.maximum(x, their_x) < tl.load(codes + encoding.COLUMNS)
            rows = tl.where(fits, tl.load(codes + encoding.ROWS), 0)
            k, t = _crop(k, dy, rows, form), _crop(t, dy, rows, form)
        for kind in tl.static_range(len(form.kinds)):
            if form.kinds[kind] != instructions.NONE and (
                len(form.kinds) == 1 or tl.load(codes + encoding.KIND) == form.kinds[kind]
            ):
                slope = tl.load(gains + encoding.SLOPE)
                k, t = _activate(k, t, left, right, writes, slope, form.kinds[kind], form)
                left, right = left + size, right + size

    if after is not None:
        _store(after + at + x, k, t, form)
    if totals is not None:
        _store_total(totals, k, count, form)
        _store_total(totals + 1, t, count, form)


@triton.jit(do_not_specialize=["count", "offsets"])
def pool(
    slabs: tl.tensor, pooled: tl.tensor, count: int, offsets: int, tall: tl.constexpr,
    wide: tl.constexpr, old: tl.constexpr, new: tl.constexpr,
) -> None:  # fmt: skip
    """Sums over blocks of `tall` by `wide` pixels on both sides, as the next stage's slabs."""
    entry = tl.program_id(0) * new.threads + tl.arange(0, new.threads)
    number = tl.minimum(entry, count - 1)
    x, y = number % new.columns, number // new.columns % new.rows
    part, slab = number // (new.rows * new.columns) % 2, number // (2 * new.rows * new.columns)
    their_y = (y + slab % offsets // new.columns) % new.rows
    their_x = (x + slab % offsets) % new.columns
    area: tl.constexpr = old.rows * old.columns
    slabs += ((slab // offsets).to(tl.int64) * area * 2 + part) * area
    total = tl.zeros(entry.shape, pooled.dtype.element_ty)
    for rows in range(tall * tall):
        p_y = y * tall + rows // tall
        dy = (their_y * tall + rows % tall - p_y + old.rows) % old.rows
        row = tl.zeros(entry.shape, pooled.dtype.element_ty)
        for columns in range(wide * wide):
            p_x = x * wide + columns // wide
            dx = (their_x * wide + columns % wide - p_x + old.columns) % old.columns
            row += tl.load(slabs + (dy * old.columns + dx) * 2 * area + p_y * old.columns + p_x)
        total += row
    tl.store(pooled + entry, total, entry < count)


@triton.jit
def _products(left: tl.tensor, right: tl.tensor, channels: int, form: tl.constexpr) -> tl.tuple:
    """The images' slab: K is the sum over channels of the pixels' products, and T is 0."""
    zeros = ()
    for _row in tl.static_range(form.rows):
        zeros += (tl.zeros(left.shape, left.dtype.element_ty),)
    k = zeros
    for _channel in range(channels):
        sums = ()
        for y in tl.static_range(form.rows):
            ours, theirs = tl.load(left + y * form.columns), tl.load(right + y * form.columns)
            sums += (tl.fma(ours, theirs, k[y]),)
        k = sums
        left, right = left + 2 * form.rows * form.columns, right + 2 * form.rows * form.columns
    return k, zeros


@triton.jit
def _load(at: tl.tensor, form: tl.constexpr) -> tl.tuple:
    k, t = (), ()
    for y in tl.static_range(form.rows):
        k += (tl.load(at + y * form.columns),)
        t += (tl.load(at + (form.rows + y) * form.columns),)
    return k, t


@triton.jit
def _store(at: tl.tensor, k: tl.tuple, t: tl.tuple, form: tl.constexpr) -> None:
    for y in tl.static_range(form.rows):
        tl.store(at + y * form.columns, k[y])
        tl.store(at + (form.rows + y) * form.columns, t[y])


@triton.jit
def _store_total(totals: tl.tensor, rows: tl.tuple, count: int, form: tl.constexpr) -> None:
    column = rows[0]
    for y in tl.static_range(1, form.rows):
        column += rows[y]
    slabs: tl.constexpr = form.threads // form.width
    is_real = tl.arange(0, form.threads) % form.width < form.columns
    total = tl.sum(tl.reshape(tl.where(is_real, column, 0.0), [slabs, form.width]), 1)
    slab = tl.program_id(0) * slabs + tl.arange(0, slabs)
    tl.store(totals + 2 * slab, total, slab < count)


@triton.jit
def _window_sum(
    rows: tl.tuple, seam: tl.tensor, x: tl.tensor, their_x: tl.tensor, window: tl.constexpr,
    form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Over the shifts that keep the pixels of both images inside them."""
    by_slab: tl.constexpr = form.threads // form.width, form.width
    tall: tl.constexpr = form.windows[window][0]
    wide: tl.constexpr = form.windows[window][1]
    above: tl.constexpr = form.windows[window][2]
    before: tl.constexpr = form.windows[window][3]
    low, high = tl.minimum(x, their_x), tl.maximum(x, their_x)
    besides, insides = (), ()
    for dx in tl.static_range(-before, wide - before):
        if dx != 0:
            besides += (tl.reshape((x + dx) & (form.width - 1), by_slab),)
            insides += (((low + dx >= 0) & (high + dx < form.columns)).to(rows[0].dtype),)
    sums = ()
    for y in tl.static_range(form.rows):
        column = rows[y]
        for i in tl.static_range(y - above, y - above + tall):
            if i != y and i >= 0 and i < form.rows:
                same_side = (seam <= min(i, y)) | (seam > max(i, y))
                column = tl.where(same_side, column + rows[i], column)
        total = column
        for shift in tl.static_range(wide - 1):
            shifted = tl.gather(tl.reshape(column, by_slab), besides[shift], 1)
            total = tl.fma(tl.reshape(shifted, x.shape), insides[shift], total)
        sums += (total,)
    return sums


@triton.jit
def _affine(k: tl.tuple, t: tl.tuple, gains: tl.tensor, form: tl.constexpr) -> tl.tuple:
    w_var, b_var = tl.load(gains + encoding.W_VAR), tl.load(gains + encoding.B_VAR)
    w_rate, b_rate = tl.load(gains + encoding.W_RATE), tl.load(gains + encoding.B_RATE)
    new_k, new_t = (), ()
    for y in tl.static_range(form.rows):
        new_k += (tl.fma(k[y], w_var, b_var),)
        new_t += (tl.fma(t[y], w_var, tl.fma(k[y], w_rate, b_rate)),)
    return new_k, new_t


@triton.jit
def _add(rows: tl.tuple, others: tl.tuple, gain: tl.tensor, form: tl.constexpr) -> tl.tuple:
    sums = ()
    for y in tl.static_range(form.rows):
        sums += (tl.fma(others[y], gain, rows[y]),)
    return sums


@triton.jit
def _crop(rows: tl.tuple, dy: tl.tensor, count: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Zero where either image's pixel is beyond `count` rows. Every dual keeps those zeros."""
    cropped = ()
    for y in tl.static_range(form.rows):
        their_y = tl.where(y + dy < form.rows, y + dy, y)  # past the seam, ours is the lower
        cropped += (tl.where(their_y < count, rows[y], 0.0),)
    return cropped


@triton.jit
def _activate(
    k: tl.tuple, t: tl.tuple, left: tl.tensor, right: tl.tensor, writes: tl.constexpr,
    slope: tl.tensor, kind: tl.constexpr, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    new_k, new_t = (), ()
    for y in tl.static_range(form.rows):
        if writes:
            ours = duals.pixel_record(k[y], kind)
            theirs = ours
            tl.store(left + y * form.columns, ours)
            tl.store(left + (form.rows + y) * form.columns, ours)
        else:
            ours, theirs = tl.load(left + y * form.columns), tl.load(right + y * form.columns)
        value, gain = duals.dual(k[y], ours, theirs, slope, kind)
        new_k += (value,)
        new_t += (gain * t[y],)
    return new_k, new_t
