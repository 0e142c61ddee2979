"""Neighbour search with no compiled extra: a k-d tree on the CPU, chunked torch elsewhere."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.errors import require_positive
from zoo.internals.compiler import uncompiled
from zoo.internals.functorch import readable

MAX_ENTRIES = 2**28
"""Largest table of uncapped radius windows (2 GB). Its width is that of the fullest window."""

_DISTANCES_AT_ONCE = 2**25


@uncompiled
def find_neighbours(
    pos: Tensor,
    batch: Tensor | None = None,
    out_pos: Tensor | None = None,
    out_batch: Tensor | None = None,
    *,
    k: int | None = None,
    radius: float | None = None,
) -> Tensor:
    """Find the window of each output point among the support points of its cloud.

    The CPU uses a k-d tree. Other devices compare all pairs of a cloud, in quadratic time.

    Args:
        pos: Support points, [points, dim].
        batch: The cloud of each support point, in any order. By default there is one cloud.
        out_pos: Output points, [outputs, dim]. By default the support points, and then each is
            in its own window.
        out_batch: The cloud of each output point.
        k: Take at most the k nearest points. Among equally far ones the choice is arbitrary.
        radius: Take only points at most this far away: all of them, unless `k` is given too.

    Returns:
        Rows of `pos`, `[outputs, largest window]`, with the nearest first and padded with -1.
    """
    check_window(k, radius)
    if out_pos is None:
        out_pos, out_batch = pos, batch
    elif (batch is None) != (out_batch is None):
        raise ValueError("With out_pos, give both batch and out_batch, or neither")
    check_points("pos", pos, batch)
    check_points("out_pos", out_pos, out_batch, dim=pos.shape[1])
    pos, out_pos = pos.detach(), out_pos.detach()
    if torch.compiler.is_exporting():
        return _in_graph(pos, batch, out_pos, out_batch, k, radius)
    if batch is None or out_batch is None:
        return _search(pos, out_pos, k, radius)

    found = [
        (rows, out_rows, _search(pos[rows], out_pos[out_rows], k, radius))
        for rows, out_rows in _paired_clouds(batch, out_batch)
    ]
    width = max((local.shape[1] for _, _, local in found), default=1)
    if k is None:
        _check_size(len(out_pos), width)
    table = torch.full((len(out_pos), width), -1, device=pos.device)
    for rows, out_rows, local in found:
        table[out_rows, : local.shape[1]] = rows[local].masked_fill(local < 0, -1)
    return table


def check_window(k: int | None, radius: float | None) -> None:
    if k is None and radius is None:
        raise ValueError("A window needs k, radius or both")
    if k is not None:
        require_positive(k=k)
    if radius is not None and not 0 < radius < math.inf:
        raise ValueError(f"radius must be positive and finite, not {radius}")


def check_shape(name: str, pos: Tensor, batch: Tensor | None, dim: int | None = None) -> None:
    if pos.ndim != 2 or pos.shape[1] != (dim or pos.shape[1]):
        raise ValueError(f"{name} must be [points, {dim or 'dim'}], not {list(pos.shape)}")
    if batch is not None and batch.shape != pos.shape[:1]:
        raise ValueError(f"{name} has {len(pos)} points, but its batch is {list(batch.shape)}")


def check_points(name: str, pos: Tensor, batch: Tensor | None, dim: int | None = None) -> None:
    check_shape(name, pos, batch, dim)
    if torch.compiler.is_compiling():  # values are checked by the search, outside the graph
        return
    if len(pos) and not math.isfinite(pos.detach().abs().max()):
        count = int((~pos.isfinite()).any(1).sum())
        raise ValueError(f"{name} has {count} points that are NaN or infinite. Leave them out.")


def cloud_rows(batch: Tensor) -> dict[int, Tensor]:
    """The rows of each cloud that has any."""
    ordered, rows = batch.sort(stable=True)
    clouds, sizes = ordered.unique_consecutive(return_counts=True)
    return dict(zip(clouds.tolist(), rows.split(sizes.tolist()), strict=False))


def _paired_clouds(batch: Tensor, out_batch: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    support = cloud_rows(batch)
    for cloud, out_rows in cloud_rows(out_batch).items():
        if cloud in support:
            yield support[cloud], out_rows


def _search(pos: Tensor, out_pos: Tensor, k: int | None, radius: float | None) -> Tensor:
    if not len(pos) or not len(out_pos):
        return torch.full((len(out_pos), k or 1), -1, device=pos.device)
    # The tree's bound is exclusive, and a point exactly on the radius is inside.
    bound = math.inf if radius is None else radius * (1 + 1e-12)
    with readable():
        return (_by_tree if pos.is_cpu else _by_distances)(pos, out_pos, k, bound)


def _by_tree(pos: Tensor, out_pos: Tensor, k: int | None, bound: float) -> Tensor:
    from scipy.spatial import cKDTree

    tree = cKDTree(pos.double().numpy(), leafsize=24, balanced_tree=False, compact_nodes=False)
    queries = out_pos.double().numpy()
    # Starting threads costs more than a small search. A loader's worker has one thread.
    workers = torch.get_num_threads() if len(queries) > 2048 else 1
    if k is None:
        sizes = tree.query_ball_point(queries, bound, return_length=True, workers=workers)
        k = max(int(sizes.max()), 1)
        _check_size(len(queries), k)
    # Asked in the tree's own order, a shuffled cloud's queries find their leaves in the cache.
    order = tree.indices if out_pos.is_set_to(pos) else slice(None)
    _, found = tree.query(queries[order], k, distance_upper_bound=bound, workers=workers)
    found[found == len(pos)] = -1
    table = np.empty_like(found)
    table[order] = found
    return torch.from_numpy(table).long().view(len(queries), k)


def _by_distances(pos: Tensor, out_pos: Tensor, k: int | None, bound: float) -> Tensor:
    def squared_distances() -> Iterator[Tensor]:
        # Differences, because the matmul form of a distance cancels far from the origin.
        dtype = torch.promote_types(torch.result_type(pos, out_pos), torch.float32)
        for chunk in out_pos.to(dtype).split(max(_DISTANCES_AT_ONCE // len(pos), 1)):
            total = chunk.new_zeros(len(chunk), len(pos))
            for axis in range(pos.shape[1]):
                difference = chunk[:, axis, None] - pos[:, axis]
                total.addcmul_(difference, difference)
            yield total

    if k is None:
        k = max(1, *(int((chunk <= bound**2).sum(1).max()) for chunk in squared_distances()))
        _check_size(len(out_pos), k)
    nearest = (chunk.topk(min(k, len(pos)), largest=False) for chunk in squared_distances())
    table = torch.cat([rows.masked_fill(squares > bound**2, -1) for squares, rows in nearest])
    return F.pad(table, (0, k - table.shape[1]), value=-1)


def _in_graph(
    pos: Tensor,
    batch: Tensor | None,
    out_pos: Tensor,
    out_batch: Tensor | None,
    k: int | None,
    radius: float | None,
) -> Tensor:
    """From all distances at once, since an exported graph has no tree and no loop."""
    if k is None:
        raise ValueError("A window of a radius alone has no fixed size. Cap it with k.")
    # Far points pad a cloud of fewer than k.
    axes = F.pad(pos.T, (0, k), value=math.inf).unbind()
    squares = (out_pos[:, :1] - axes[0]).square()
    for i, axis in enumerate(axes[1:], 1):
        squares = squares + (out_pos[:, i : i + 1] - axis).square()
    if batch is not None and out_batch is not None:
        squares = squares.masked_fill(out_batch[:, None] != F.pad(batch, (0, k)), math.inf)
    squares, rows = squares.topk(k, largest=False)
    return rows.where(squares < math.inf if radius is None else squares <= radius**2, -1)


def _check_size(outputs: int, width: int) -> None:
    if outputs * width > MAX_ENTRIES:
        raise ValueError(
            f"The radius holds up to {width:,} points around each of {outputs:,}, which is past "
            f"the limit of {MAX_ENTRIES:,} in all. Use a smaller radius, or cap it with k."
        )
