"""The normal equations of ridge regression on features: (G + penalty I) w = b.

G is the weighted sum of f f^T over the rows, and b that of f y^T. With an unpenalised intercept
the features f and the targets y are centred first.
"""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.inference.features.forms import Form, Frame, Moments, Rows, Sketch, Sums
from zoo.inference.features.spectrum import Spectrum
from zoo.inference.panels import factor_bytes, inverse_by_panels
from zoo.inference.scale import Scale
from zoo.kernels.gram.structured import Inverse, conjugate_gradients
from zoo.runtime.memory import free_bytes
from zoo.runtime.progress import progress_bar

DECOMPOSED = 4096
"""The most features, or stored rows, whose matrix is decomposed: ten seconds of one core."""
PRECONDITIONER = 2048
"""The rank of the preconditioner of any larger."""
STEPS = 2000


class Equations:
    """Those of the leading features of a form.

    Args:
        form: The rests of the rows.
        moments: Its other sums.
        frame: What was taken off the rows.
        size: The number of features.
        has_intercept: Whether there is an unpenalised constant.

    Attributes:
        weight: The sum of the rows' weights.
        centre: What is taken off the features: their mean, or zero without an intercept.
        offset: The same of the targets.
        right: b.
        squares: The weighted sum of the squares of each output's targets, less the offset.
        scale: That of the features' Gram matrix, which ridges are relative to.
    """

    def __init__(
        self, form: Form, moments: Moments, frame: Frame, size: int, has_intercept: bool
    ) -> None:
        self.form, self.size, self.has_intercept = form, size, has_intercept
        self._basis = basis = frame.basis[:size]
        cross, own, known = moments.cross[:size], moments.own, basis.shape[1]
        self.weight = own[0, 0].item()
        rest, side = cross[:, 0] / self.weight, own[0] / self.weight
        mean = rest + basis @ side[:known]
        self._rest, self._side = rest * has_intercept, side * has_intercept
        self.centre, self.offset = mean * has_intercept, self._side[known:]
        cross = cross - self.weight * self._rest.outer(self._side)
        own = own - self.weight * self._side.outer(self._side)
        if has_intercept:  # exactly, since the features' large mean multiplies what is left
            cross[:, 0] = own[0] = own[:, 0] = 0
        half = cross[:, :known] + basis @ own[:known, :known] / 2
        # G is the form's matrix plus the product of these two.
        self._tall = torch.cat([half, basis, -self.weight * self._rest[:, None]], 1)
        self._wide = torch.cat([basis, half, self._rest[:, None]], 1).T
        self.right = cross[:, known:] + basis @ own[:known, known:]
        self.squares = own.diagonal()[known:].clamp(min=0)
        self._trace = moments.squares[:size].sum() + (self._tall * self._wide.T).sum()
        diagonal = self._trace / self.weight + self.centre.square().sum()
        self.scale = Scale(diagonal, mean.square().sum(), has_intercept)

    @cached_property
    def is_decomposed(self) -> bool:
        """Whether `spectrum` is exact, so that it solves for any penalty."""
        if isinstance(self.form, Rows):
            return len(self.form.sides()) <= DECOMPOSED
        return self.size <= DECOMPOSED

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    def __getitem__(self, where: tuple[slice, slice]) -> Tensor:
        """Return a panel of the sums from the diagonal down, as `inverse_by_panels` reads it."""
        assert isinstance(self.form, Sums)
        start, end = where[1].start, where[1].stop
        panel = self.form.lower(start, end, self.size)
        return panel.addmm_(self._tall[start:], self._wide[:, start:end])

    def spectrum(self) -> Spectrum:
        """Return all eigenvalues of G where that is affordable, and otherwise the largest."""
        if not self.is_decomposed:
            sketch = Sketch(self.size, min(PRECONDITIONER, self.size), self.right.device)
            image = self.form.sketched(sketch).addmm_(self._tall, sketch(self._wide))
            core = torch.cat([sketch(band) for band in image.T.split(128)])
            is_rough = self.form.dtype != torch.float64
            return Spectrum.of_sketch(image, core, self._trace.item(), 1e-6 if is_rough else 1e-12)
        if not isinstance(self.form, Rows):
            return Spectrum.of_matrix(self[0:, 0 : self.size])
        sides, known = self.form.sides(), self._basis.shape[1]
        roots, rows = sides[:, :1], torch.cat([*self.form.rests(self.size)])
        rows.addmm_(sides[:, :known] - roots * self._side[:known], self._basis.T)
        return Spectrum.of_rows(rows.addmm_(roots, self._rest[None], alpha=-1))

    def intercept(self, weights: Tensor) -> Tensor:
        """Return the constant of each output, which makes the residuals' mean zero."""
        return self.offset - self.centre @ weights

    def iterate(
        self, spectrum: Spectrum, penalty: float, start: Tensor, tolerance: float
    ) -> Tensor:
        """Solve by conjugate gradients, until the loss is within a share `tolerance` of its least.

        Sums are factored instead, once the steps have cost as much as that.
        """
        limit = STEPS
        if isinstance(self.form, Sums) and factor_bytes(self.size) < free_bytes(start.device):
            limit = min(self.size // (8 * max(start.shape[1], 4)), STEPS)

        def times(v: Tensor) -> Tensor:
            return self.form.times(v).addmm_(self._tall, self._wide @ v).add_(v, alpha=penalty)

        precondition = partial(spectrum.precondition, penalty)
        found = self._descended(times, precondition, start, tolerance, limit)
        if found is None and limit < STEPS and (inverse := inverse_by_panels(self, penalty)):
            found = inverse(self.right)
        if found is None:
            raise ArithmeticError(
                f"The normal equations are too near singular at a ridge of "
                f"{penalty / self.scale.unit:.1g}. Raise the ridge or the tolerance."
            )
        return found

    def _descended(
        self,
        times: Callable[[Tensor], Tensor],
        precondition: Inverse,
        start: Tensor,
        tolerance: float,
        limit: int,
    ) -> Tensor | None:
        """What the last quarter of the steps has gained stands for what is left to gain."""
        left = self.right - times(start) if start.any() else self.right
        loss = self.squares - (start * (self.right + left)).sum(0)
        gains: list[Tensor] = []
        steps = islice(conjugate_gradients(times, precondition, left), limit)
        with progress_bar("Conjugate gradients", unit=" steps", shown=True) as bar:
            for step, (x, residual, _) in enumerate(steps):
                gains.append((x * (left + residual)).sum(0))
                if step >= (window := max(step // 4, 3)):
                    goal = (tolerance * (loss - gains[-1])).clamp(min=1e-15 * self.squares)
                    if (gains[-1] - gains[-1 - window] <= goal).all():
                        return start + x
                bar.update()
        return None


class Model(NamedTuple):
    """Equations that are solved at one ridge."""

    equations: Equations
    spectrum: Spectrum
    ridge: float
    penalty: float
    weights: Tensor
    """`[features, outputs]`."""
