"""The order of a layer's units in which their weights change least: a travelling salesman's."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LONGEST_MOVED = 3


def smoothest_order(rows: Tensor) -> Tensor:
    """Return an order of `[units, features]` with a low sum of |row[i + 1] - row[i]|^2.

    The least is NP-hard to find. This starts from the nearest-neighbour path, or from the given
    order if that is smoother. It ends where neither reversing a stretch (2-opt) nor moving up to
    three units elsewhere (Or-opt) helps.
    """
    points = rows.detach().cpu().double()
    points = points - points.mean(0)
    # A further stop at no distance from any other turns the open path into a tour.
    cost = np.pad(torch.cdist(points, points).square_().numpy(), (0, 1))
    tours = _nearest_neighbours(cost), np.roll(np.arange(len(cost)), 1)
    tour = min(tours, key=lambda tour: cost[tour[:-1], tour[1:]].sum())
    tour, least = np.append(tour, tour[0]), 1e-12 * cost.max()
    while _reverse_stretches(tour, cost, least) or _move_stretches(tour, cost, least):
        pass
    return torch.from_numpy(tour[1:-1]).to(rows.device)


def _nearest_neighbours(cost: NDArray) -> NDArray:
    tour, barred = [len(cost) - 1], np.zeros(len(cost))
    for _ in range(len(cost) - 1):
        barred[tour[-1]] = np.inf
        tour.append(int((cost[tour[-1]] + barred).argmin()))
    return np.array(tour)


def _reverse_stretches(tour: NDArray, cost: NDArray, least: float) -> bool:
    """Reverse in place the best stretch from each stop, and say whether any was."""
    has_changed, edges = False, cost[tour[:-1], tour[1:]]
    for i in range(len(tour) - 3):
        joined = cost[tour[i]][tour[i + 2 : -1]] + cost[tour[i + 1]][tour[i + 3 :]]
        gains = edges[i] + edges[i + 2 :] - joined
        if gains[best := gains.argmax()] > least:
            tour[i + 1 : i + 3 + best] = tour[i + 2 + best : i : -1]
            has_changed, edges = True, cost[tour[:-1], tour[1:]]
    return has_changed


def _move_stretches(tour: NDArray, cost: NDArray, least: float) -> bool:
    """Move in place each short stretch to its best edge, either way round; say whether any was."""
    has_changed, edges = False, cost[tour[:-1], tour[1:]]
    for count in range(1, _LONGEST_MOVED + 1):
        for i in range(1, len(tour) - count):
            end = i + count
            saved = edges[i - 1] + edges[end - 1] - cost[tour[i - 1], tour[end]]
            first, last = cost[tour[i]][tour], cost[tour[end - 1]][tour]
            added = np.stack([first[:-1] + last[1:], last[:-1] + first[1:]]) - edges
            added[:, i - 1 : end] = np.inf
            is_reversed, edge = divmod(int(added.argmin()), len(edges))
            if saved - added[is_reversed, edge] > least:
                stretch = tour[i:end][:: -1 if is_reversed else 1]
                rest = np.delete(tour, slice(i, end))
                tour[:] = np.insert(rest, edge + 1 - (count if edge > i else 0), stretch)
                has_changed, edges = True, cost[tour[:-1], tour[1:]]
    return has_changed
