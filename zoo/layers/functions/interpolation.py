"""From one grid to another, by local polynomials, in operations that can be exported."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.layers.functions.bases import Expansion
from zoo.layers.functions.sampling import Domain

_STENCILS = {False: 4, True: 8}
"""The points of a polynomial, by whether the axis is periodic. Many would swing near an end."""


def is_periodic(model: nn.Module) -> bool:
    """Whether the model joins the two ends of each axis, as Fourier bases do."""
    if not all(getattr(part, "is_periodic", True) for part in model.modules()):
        return False
    bases = [part for part in model.modules() if isinstance(part, Expansion)]
    return bool(bases) and all(basis.name == "fourier" for basis in bases)


def periods_of(model: nn.Module) -> list[float]:
    """The period of the output along each axis, or none unless the model `is_periodic`."""
    if not is_periodic(model):
        return []
    *_, last = (part for part in model.modules() if isinstance(part, Expansion))
    return [high - low for low, high in last.box.bounds]


def regridded(
    values: Tensor, known: Sequence[Tensor], asked: Sequence[Tensor], domain: Domain, periodic: bool
) -> Tensor:
    """Interpolate the last axes of `values` from the grid `known` to the grid `asked`.

    The polynomials have degree 3, or 7 if `periodic`. A point of both grids keeps its value.
    """
    for axis, (old, new, (low, high)) in enumerate(
        zip(known, asked, domain, strict=True), values.ndim - len(known)
    ):
        old, new = (
            (points.to(values.device).double() - low) / (high - low) for points in (old, new)
        )
        stencils, weights = _lagrange(old, new, periodic)
        near = values.movedim(axis, -1)[..., stencils].double()
        values = (near * weights).sum(-1).movedim(-1, axis).to(values.dtype)
    return values


def _lagrange(old: Tensor, new: Tensor, periodic: bool) -> tuple[Tensor, Tensor]:
    """For each new point of [0, 1], the indices of the old points around it, and their weights."""
    size, count = _STENCILS[periodic], torch.ones_like(old, dtype=torch.long).sum()
    slots = torch.arange(size, device=old.device)
    if torch.compiler.is_exporting():  # ONNX has no search
        passed = (old <= new[:, None]).long().sum(1)
    else:
        passed = torch.searchsorted(old, new, right=True)
    first = passed[:, None] - size // 2
    if periodic:
        count = count - (old[-1] - old[0] > 1 - 1e-6).long()  # both ends are one point
        turns = ((first + slots).double() / count.double()).floor()
        stencils = first + slots - turns.long() * count
        knots, is_real = old[stencils] + turns, slots >= 0
    else:
        stencils = (first.minimum(count - size).clamp(min=0) + slots).minimum(count - 1)
        knots, is_real = old[stencils], slots < count
    weights = is_real.double().expand_as(knots)
    for shift in range(1, size):
        other = (slots + shift) % size
        counts = is_real & is_real[other]
        gaps = (knots - knots[:, other]).where(counts, 1.0)
        weights = weights * ((new[:, None] - knots[:, other]) / gaps).where(counts, 1.0)
    return stencils, weights
