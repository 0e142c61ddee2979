"""`interpolant_moments` in operations whose shapes follow from the number of points alone.

It is the same rule on the same pieces, for a graph that takes any grid. Where the other drops an
empty piece, this one keeps it, and its Gauss rule is long enough for the widest piece there can be.
"""

import numpy as np
import torch
from torch import Tensor

from zoo.layers.functions.families import Family, fourier


def exported_moments(axis: Tensor, family: Family, count: int, degree: int) -> Tensor:
    """[count, points], or NaN unless the axis rises."""
    nodes, points = axis.double(), axis.shape[0]
    used = (torch.ones_like(nodes, dtype=torch.long).sum() - 1).clamp(max=degree)
    moments = _by_node(nodes, family, count, degree, used)
    if family is fourier:
        around = _by_node(torch.cat([nodes - 1, nodes, nodes + 1]), family, count, degree, used)
        is_open = nodes[-1] - nodes[0] < 1 - 1e-5  # the ends are neighbours
        moments = around.reshape(3, points, count).sum(0).where(is_open, moments)
    rises = (nodes[1:] > nodes[:-1]).long().sum()
    return moments.T.where(rises == points - 1, torch.nan)


def _by_node(nodes: Tensor, family: Family, count: int, degree: int, used: Tensor) -> Tensor:
    """The polynomials have the degree `used`, which a short axis makes lower than `degree`."""
    last = nodes.shape[0] - 1
    low, high = 2 * nodes[:1] - nodes[1:2], 2 * nodes[-1:] - nodes[-2:-1]
    halves = torch.arange(2 * last + 1)
    inner = (nodes[halves // 2] + nodes[(halves + 1) // 2]) / 2  # nodes and middles in turn
    edges = torch.cat([low * 0, low, inner, high, high * 0 + 1]).clamp(0, 1)
    starts, widths = edges[:-1, None], (edges[1:] - edges[:-1])[:, None]
    offsets, shares = np.polynomial.legendre.leggauss(count + degree // 2 + 6)
    x = starts + widths * torch.from_numpy((offsets + 1) / 2)  # [pieces, order]

    passed = (torch.arange(2 * last + 4) - 1).clamp(min=0)  # entries of `inner` left of each piece
    first = (passed + used % 2) // 2 - (used + 1) // 2
    slots = torch.arange(degree + 1)
    stencils = (first.minimum(last - used).clamp(min=0)[:, None] + slots).clamp(max=last)
    is_real = (slots <= used)[:, None]
    knots, held = nodes[stencils][..., None], x.maximum(low).minimum(high)[:, None]
    cardinal = (widths * torch.from_numpy(shares / 2))[:, None] * is_real.double()
    for shift in range(1, degree + 1):
        other = (slots + shift) % (degree + 1)
        factors = (held - knots[:, other]) / (knots - knots[:, other])
        cardinal = cardinal * factors.where(is_real & is_real[other], 1.0)
    pieces = (cardinal @ family(x, count)).flatten(0, 1)
    rows = stencils.reshape(-1, 1).expand(-1, count)
    return pieces.new_zeros(last + 1, count).scatter_add(0, rows, pieces)
