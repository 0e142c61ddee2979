"""The linear algebra of Nystrom's method: choosing landmarks, whitening, principal components."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.backends.products import inner

_ROUNDS = 4  # of k-means
_WIDE = 256  # columns, from which rows themselves serve better than the centres of k-means
_DISTANCES = 2**22  # that are held at once
_SMALL = 256  # rows of a matrix that is inverted at once
_JITTER = {torch.float32: 1e-6, torch.float64: 1e-11}
"""Of each landmark's variance, so that whitening does not amplify the responses' rounding."""


def random_rows(batches: Sequence[Features], count: int, generator: torch.Generator) -> Tensor:
    """The vectors at `count` random positions, or at all, in random order: [count, width]."""
    sizes = [x.variances.numel() for x in batches]
    ranks = torch.randperm(sum(sizes), generator=generator)
    parts = zip(batches, ranks.split(sizes), strict=True)
    rows = [x.rows((part < count).nonzero()[:, 0].to(x.variances.device)) for x, part in parts]
    return torch.cat(rows)[ranks[ranks < count].argsort().to(rows[0].device)]


def centroids(rows: Tensor, weights: Tensor, count: int, on_sphere: bool) -> Tensor:
    """At most `count` landmarks among vectors in random order, by k-means.

    Args:
        rows: The vectors, [rows, width].
        weights: Of each column in the squared distance.
        count: With no more different rows than this, they are the landmarks.
        on_sphere: Only a row's direction matters, and a landmark's norm is the rows' typical one.
    """
    scales = weights.clamp(min=0).sqrt()
    used = scales.nonzero()[:, 0]
    if not len(used):
        return rows[:1]
    points = rows[:, used] * scales[used].to(rows)
    norms = points.norm(dim=1, keepdim=True)
    if (typical := norms.square().mean().sqrt()) == 0:
        return rows[:1]
    if on_sphere:
        live = (norms[:, 0] > 1e-6 * typical).nonzero()[:, 0]
        # A row counts as much as its norm, so it comes early with a chance in proportion to that.
        waits = torch.empty(len(live), device="cpu").exponential_(generator=torch.Generator())
        live = live[(waits.to(norms) / norms[live, 0]).argsort()]
        rows, points = (part[live] * (typical / norms[live]) for part in (rows, points))
    # Centred and of unit size, so that float32 tells them apart.
    points = points - points.mean(0)
    points = (points / points.abs().max().clamp(min=torch.finfo(points.dtype).tiny)).float()
    different = _first_of_each(points)
    if len(different) <= count:
        return rows[different]
    start = different[:count]
    if on_sphere and len(used) >= _WIDE:
        return rows[start]
    centres = points[start]
    for _ in range(_ROUNDS):
        nearest = _nearest(points, centres)
        centres = _means(points, nearest, centres)
    landmarks = _means(rows, nearest, rows[start])
    if on_sphere:
        norms = (landmarks * scales.to(rows)).norm(dim=1, keepdim=True)
        landmarks = landmarks * (typical / norms.clamp(min=1e-6 * typical))
    return landmarks


def whitening(gram: Tensor, dtype: torch.dtype) -> Tensor:
    """The upper triangular W with W W^T = gram^-1, for responses that are computed in `dtype`.

    So the first columns of the whitened responses are the features of the first landmarks alone.
    `gram` is overwritten, since at a large rank few such matrices fit in memory.
    """
    if not torch.stack(gram.aminmax()).isfinite().all():
        raise OverflowError("The kernel overflows float64. Lower w_std or the inputs' scale.")
    variances = gram.diagonal()
    scales = variances.where(variances > 0, torch.inf).rsqrt()
    diagonal, jitter = gram.mul_(scales).mul_(scales[:, None]).diagonal(), _JITTER[dtype]
    while True:  # a dual by quadrature is positive definite only to its own accuracy
        diagonal.fill_(1 + jitter)
        factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
        if not failed and factor.diagonal().min() ** 2 > jitter / 2:
            return _invert(factor).mul_(scales[:, None])
        jitter *= 10


def exhausts_float32(gram: Tensor) -> bool:
    """Whether most of the landmarks add less than `whitening` keeps of float32 responses."""
    jittered = gram + torch.diag(_JITTER[torch.float32] * gram.diagonal())
    factor, failed = torch.linalg.cholesky_ex(jittered)
    shares = factor.diagonal().square() / gram.diagonal()
    return not failed and bool(shares.median() < 3 * _JITTER[torch.float32])


def _invert(upper: Tensor) -> Tensor:
    """Invert an upper triangular matrix in place, half by half."""
    if len(upper) <= _SMALL:
        return upper.copy_(
            torch.linalg.solve_triangular(upper, torch.eye(len(upper)).to(upper), upper=True)
        )
    half = len(upper) // 2
    first, second = _invert(upper[:half, :half]), _invert(upper[half:, half:])
    upper[:half, half:] = (first @ upper[:half, half:] @ second).neg_()
    return upper


def principal(rows: Tensor, weights: Tensor, count: int) -> Tensor:
    """The P, [width, at most count], that takes X P P^T X^T nearest to X diag(weights) X^T.

    Its columns are in order of falling variance. Weights may be negative where the kernel is not.
    """
    rows = rows.double()
    if len(rows) > rows.shape[1] and (weights >= 0).all():
        scaled = rows * weights.sqrt()
        return weights.sqrt().view(-1, 1) * _leading(scaled.T @ scaled, count)[1]
    if len(rows) > rows.shape[1]:  # fewer rows with the same second moments
        rows = torch.linalg.qr(rows, mode="r").R
    weighted = rows * weights
    values, vectors = _leading(weighted @ rows.T, count)
    return weighted.T @ (vectors * values.where(values > 0, torch.inf).rsqrt())


def _leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues that are more than rounding, or else one, and their vectors."""
    values, vectors = torch.linalg.eigh(matrix)
    kept = max(min(int((values > 1e-13 * values[-1].abs()).sum()), count), 1)
    return values[-kept:].flip(0), vectors[:, -kept:].flip(1)


def _first_of_each(points: Tensor) -> Tensor:
    """The indices of the different rows, in order."""
    direction = torch.randn(points.shape[1], dtype=torch.float64, generator=torch.Generator())
    keys = torch.cat([(part * direction.to(part.device)).sum(1) for part in points.split(1024)])
    keys, order = keys.sort(stable=True)
    is_new = torch.cat([torch.ones_like(keys[:1], dtype=torch.bool), keys.diff() != 0])
    return order[is_new].sort().values


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    halves = centres.square().sum(1) / -2
    parts = points.split(max(_DISTANCES // len(centres), 1))
    return torch.cat([inner(part, centres).add_(halves).argmax(1) for part in parts])


def _means(points: Tensor, groups: Tensor, default: Tensor) -> Tensor:
    counts = groups.bincount(minlength=len(default))[:, None]
    sums = torch.zeros_like(default).index_put_((groups,), points, accumulate=True)
    return torch.where(counts > 0, sums / counts.clamp(min=1), default)
