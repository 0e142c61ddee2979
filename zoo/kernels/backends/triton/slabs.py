"""The Triton kernels of the fused CNTK.

A convolution only mixes entries K[p, q] with the same offset q - p. Here offsets wrap
around the image, so that each *slab* is as large as the image and no thread idles. It holds up to
four true offsets, and a window stops at the *seams* between them.

A thread has one column of a slab in registers, as a tuple with a tensor for each row, from the
start of a stage to its end. Sums down a column are plain additions, and sums along a row are warp
shuffles. Every sum has a fixed order. A stride leaves its pixels in place, among others that
nothing reads, and the offsets that it does not divide are skipped.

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
    pair = slab // offsets
    dy, dx = _offset(slab % offsets, form)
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
        shared = tl.full((), 1, k[0].dtype)  # 0 where the two pixels have parameters of their own
        if form.by_entry:
            is_own = (tl.load(codes + encoding.BY_ENTRY) != 0) & (slab % offsets != 0)
            shared = tl.where(is_own, 0.0, 1.0).to(k[0].dtype)
        k, t = _affine(k, t, gains, shared, form)
        if form.homes > 0 and tl.load(codes + encoding.OTHER_HOME) >= 0:
            other_k, other_t = _load(home + tl.load(codes + encoding.OTHER_HOME) * size, form)
            k = _add(k, other_k, tl.load(gains + encoding.OTHER_GAIN), form)
            t = _add(t, other_t, tl.load(gains + encoding.OTHER_GAIN), form)
        for kind in tl.static_range(len(form.kinds)):
            if form.kinds[kind] != instructions.NONE and (
                len(form.kinds) == 1 or tl.load(codes + encoding.KIND) == form.kinds[kind]
            ):
                if writes:
                    _write(k, left, x, codes, gains, form.kinds[kind], form)
                k, t = _activate(k, t, left, right, gains, shared, form.kinds[kind], form)
                left, right = left + size, right + size
        if form.shrinks:
            fits = tl.maximum(x, their_x) < tl.load(codes + encoding.COLUMNS)
            rows = tl.where(fits, tl.load(codes + encoding.ROWS), 0)
            k, t = _crop(k, dy, rows, form), _crop(t, dy, rows, form)

    if after is not None:
        _store(after + at + x, k, t, form)
    if totals is not None:
        is_kept = (x % form.scale[1] == 0) & (their_x % form.scale[1] == 0)
        _store_total(totals, k, dy, is_kept, count, form)
        _store_total(totals + 1, t, dy, is_kept, count, form)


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
    far_y, far_x = _offset(slab % offsets, new)
    their_y, their_x = (y + far_y) % new.rows, (x + far_x) % new.columns
    area: tl.constexpr = old.rows * old.columns
    across: tl.constexpr = old.columns // old.steps[1]  # offsets along a row
    slabs += (
        (slab // offsets).to(tl.int64) * (old.rows // old.steps[0] * across) * 2 + part
    ) * area
    total = tl.zeros(entry.shape, pooled.dtype.element_ty)
    for rows in range(tall * tall):
        p_y, q_y = (
            (y * tall + rows // tall) * old.scale[0],
            (their_y * tall + rows % tall) * old.scale[0],
        )
        dy = (q_y - p_y + old.rows) % old.rows // old.steps[0]
        row = tl.zeros(entry.shape, pooled.dtype.element_ty)
        for columns in range(wide * wide):
            p_x = (x * wide + columns // wide) * old.scale[1]
            q_x = (their_x * wide + columns % wide) * old.scale[1]
            dx = (q_x - p_x + old.columns) % old.columns // old.steps[1]
            row += tl.load(slabs + (dy * across + dx) * 2 * area + p_y * old.columns + p_x)
        total += row
    tl.store(pooled + entry, total, entry < count)


@triton.jit
def _offset(number: tl.tensor, form: tl.constexpr) -> tl.tuple:
    across: tl.constexpr = form.columns // form.steps[1]
    return number // across * form.steps[0], number % across * form.steps[1]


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
def _slab_sums(column: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """Over the threads of each slab, without the spare ones."""
    is_real = tl.arange(0, form.threads) % form.width < form.columns
    by_slab: tl.constexpr = form.threads // form.width, form.width
    return tl.sum(tl.reshape(tl.where(is_real, column, 0.0), by_slab), 1)


@triton.jit
def _store_total(
    totals: tl.tensor, rows: tl.tuple, dy: tl.tensor, is_kept: tl.tensor, count: int,
    form: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the pairs of pixels that all strides keep, in the columns that `is_kept`."""
    column = tl.zeros_like(rows[0])
    for y in tl.static_range(0, form.rows, form.scale[0]):
        column += tl.where((y + dy) % form.rows % form.scale[0] == 0, rows[y], 0.0)
    slabs: tl.constexpr = form.threads // form.width
    slab = tl.program_id(0) * slabs + tl.arange(0, slabs)
    tl.store(totals + 2 * slab, _slab_sums(tl.where(is_kept, column, 0.0), form), slab < count)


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
    gap_y: tl.constexpr = form.windows[window][4]
    gap_x: tl.constexpr = form.windows[window][5]
    low, high = tl.minimum(x, their_x), tl.maximum(x, their_x)
    besides, insides = (), ()
    for dx in tl.static_range(-before * gap_x, (wide - before) * gap_x, gap_x):
        if dx != 0:
            besides += (tl.reshape((x + dx) & (form.width - 1), by_slab),)
            insides += (((low + dx >= 0) & (high + dx < form.columns)).to(rows[0].dtype),)
    sums = ()
    for y in tl.static_range(form.rows):
        column = rows[y]
        for i in tl.static_range(y - above * gap_y, y + (tall - above) * gap_y, gap_y):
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
def _affine(
    k: tl.tuple, t: tl.tuple, gains: tl.tensor, shared: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    w_var, b_var = tl.load(gains + encoding.W_VAR), tl.load(gains + encoding.B_VAR)
    w_rate, b_rate = (
        shared * tl.load(gains + encoding.W_RATE),
        shared * tl.load(gains + encoding.B_RATE),
    )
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
    """Zero where either image's pixel is beyond `count` rows."""
    cropped = ()
    for y in tl.static_range(form.rows):
        their_y = tl.where(y + dy < form.rows, y + dy, y)  # past the seam, ours is the lower
        cropped += (tl.where(their_y < count, rows[y], 0.0),)
    return cropped


@triton.jit
def _write(
    k: tl.tuple, record: tl.tensor, x: tl.tensor, codes: tl.tensor, gains: tl.tensor,
    kind: tl.constexpr, form: tl.constexpr,
) -> None:  # fmt: skip
    """Store the plane of an activation, given each pixel's variance."""
    mean, eps = k[0], tl.load(gains + encoding.EPS)
    if kind > instructions.NORM:
        rows, scale_y = tl.load(codes + encoding.ROWS), tl.load(codes + encoding.SCALE_Y)
        columns, scale_x = tl.load(codes + encoding.COLUMNS), tl.load(codes + encoding.SCALE_X)
        column, is_kept = tl.zeros_like(k[0]), (x < columns) & (x % scale_x == 0)
        for y in tl.static_range(form.rows):
            term = tl.sqrt(tl.abs(k[y])) if kind == instructions.CENTRE else k[y]
            column += tl.where(is_kept & (y < rows) & (y % scale_y == 0), term, 0.0)
        means = _slab_sums(column, form) / (tl.cdiv(rows, scale_y) * tl.cdiv(columns, scale_x))
        by_slab: tl.constexpr = form.threads // form.width, form.width
        mean = tl.reshape(tl.broadcast_to(means[:, None], by_slab), x.shape)
    for y in tl.static_range(form.rows):
        number = duals.pixel_record(k[y], mean, eps, kind)
        tl.store(record + y * form.columns, number)
        tl.store(record + (form.rows + y) * form.columns, number)
    tl.debug_barrier()


@triton.jit
def _activate(
    k: tl.tuple, t: tl.tuple, left: tl.tensor, right: tl.tensor, gains: tl.tensor,
    shared: tl.tensor, kind: tl.constexpr, form: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    a, eps = tl.load(gains + encoding.SLOPE), tl.load(gains + encoding.EPS)
    coupling, rate = (
        tl.load(gains + encoding.COUPLING),
        shared * tl.load(gains + encoding.GAIN_RATE),
    )
    new_k, new_t = (), ()
    for y in tl.static_range(form.rows):
        ours, theirs = tl.load(left + y * form.columns), tl.load(right + y * form.columns)
        if form.has_gains and kind < instructions.NORM:
            value, slope, gained = duals.dual(k[y] * coupling, ours, theirs, a, eps, kind)
            new_t += (tl.fma(slope, tl.fma(k[y], -rate, t[y] * coupling), gained * rate),)
        else:
            value, slope, gained = duals.dual(k[y], ours, theirs, a, eps, kind)
            new_t += (slope * t[y],)
        new_k += (value,)
    return new_k, new_t
