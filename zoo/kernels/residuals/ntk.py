"""The NTK of a physics-informed network, with a block for each pair of its residuals."""

from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.kernels.exact import ExactKernel
from zoo.kernels.finite.empirical import differentiating
from zoo.kernels.finite.modes import is_batch_norm, without_noise
from zoo.kernels.kernel import Kernel
from zoo.kernels.residuals.jets import Function, Residual, Term, linearised
from zoo.kernels.residuals.limit import Limit
from zoo.kernels.residuals.network import Network

Residuals = dict[str, tuple[Residual, Tensor]]


class ResidualNTK:
    """The kernel dr(x)/dw . dr'(x')/dw of residuals r that differentiate a network in its inputs.

    With L and L' the residuals' linearisations in the network's function, that is L L' Theta(x, x')
    for the network's own NTK Theta. Under gradient descent on half their sum of squares, the
    residuals change at the rate -K r.

    A twin's derivatives are central differences in float64, whose steps follow the kernel's own
    length. For one tanh layer with Gaussian weights on one input, a block's largest error relative
    to its diagonal was under 0.1%, 0.3%, 2% and 6% at the orders 1 to 4, against a sum over 2^15
    Sobol points, on six points within 4 of zero. With PyTorch's uniform weights on one to three
    inputs it was 3% and 6% at the orders 1 and 2, and higher ones are refused. So is a derivative
    that meets a kink, such as ReLU's, where the limit is infinite.

    Args:
        model: A module from `[points, dimensions]` to `[points, outputs]`, or its exact twin.
        around: For a twin, the function at which to linearise a residual that is not linear.
        **residuals: Each is `(residual, x)`, with the points x as `[points, dimensions]`.
            `residual(u, x)` calls u in the place of the model, differentiates it by
            `torch.autograd.grad`, and returns `[points]` or `[points, components]`, or a tuple
            of such. It may call u several times, as for a periodic boundary, but not `torch.func`.

    Example:
        >>> def slope(u, x):
        ...     return torch.autograd.grad(u(x).sum(), x, create_graph=True)[0]
        >>> model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        >>> start = (lambda u, x: u(x), torch.zeros(1, 1))
        >>> ntk = zoo.ResidualNTK(model, equation=(slope, torch.rand(5, 1)), boundary=start)
        >>> ntk.block("equation", "boundary").shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        model: nn.Module | Kernel,
        *,
        around: Function | None = None,
        **residuals: tuple[Residual, Tensor],
    ) -> None:
        if not residuals:
            raise ValueError("Name at least one residual, as in equation=(residual, x)")
        for name, given in residuals.items():
            x = given[1] if isinstance(given, tuple | list) and len(given) == 2 else None
            if not (isinstance(x, Tensor) and x.ndim == 2 and x.numel() and x.is_floating_point()):
                raise ValueError(f"{name} must be (residual, x), with x as [points, dimensions]")
        self._kernel: Limit | Network
        if isinstance(model, Kernel):
            x = next(iter(residuals.values()))[1].detach()
            model = _exact(model.resolved(x), x)
            outputs = torch.Size(model.output_shape(x))
            self._terms = (
                _linear(outputs, residuals) if around is None else _linearised(around, residuals)
            )
            with differentiating():
                self._kernel = Limit(model, list(chain(*self._terms.values())))
            return
        if around is not None:
            raise ValueError("around is for a twin. A network is linearised at its own function.")
        if any(is_batch_norm(module) and module.training for module in model.modules()):
            raise ValueError("BatchNorm in training mode mixes the points, and their derivatives")
        model = without_noise(model)
        self._terms, self._kernel = _linearised(model, residuals), Network(model)

    @property
    def error(self) -> float:
        """About the relative error of a twin's derivatives, which are differences. Otherwise 0."""
        return self._kernel.error

    def block(self, rows: str, columns: str | None = None) -> Tensor:
        """Return the block of two residuals, or of one, with a point's components side by side."""
        if unknown := {rows, columns or rows} - self._terms.keys():
            raise KeyError(f"The residuals are {', '.join(self._terms)}, and not {min(unknown)}")
        with differentiating():
            return self._kernel.between(self._terms[rows], self._terms[columns or rows])

    def dense(self) -> Tensor:
        """Return the whole matrix, with the residuals in the order in which they were named."""
        names, rows = list(self._terms), list[list[Tensor]]()
        for at, name in enumerate(names):
            rows.append([row[at].T for row in rows] + [self.block(name, n) for n in names[at:]])
        return torch.cat([torch.cat(row, 1) for row in rows])

    def traces(self) -> dict[str, float]:
        """Return the trace of each residual's own block, at a cost that is linear in its points."""
        with differentiating():
            return {n: self._kernel.diagonal(t).sum().item() for n, t in self._terms.items()}


def _linearised(u: Function, residuals: Residuals) -> dict[str, list[Term]]:
    terms = {}
    for name, (residual, x) in residuals.items():
        try:
            with differentiating():
                terms[name] = linearised(residual, u, x)
        except ValueError as error:
            raise ValueError(f"The residual {name} has no NTK: {error}") from error
    return terms


def _exact(kernel: Kernel, x: Tensor) -> ExactKernel:
    """Refuse a twin whose derivatives are not the network's."""
    if not isinstance(kernel, ExactKernel):
        raise NoTwinError("Only an exact twin has derivatives. Pass a wide network in its place.")
    if kernel.link is not None:
        raise NoTwinError(f"The twin leaves out the last {kernel.link}. Move it to the residuals.")
    if kernel.output_positions(x) != ():
        raise NoTwinError("The model's outputs must be [points, outputs], without positions.")
    return kernel


def _linear(outputs: torch.Size, residuals: Residuals) -> dict[str, list[Term]]:
    """The terms of residuals that have the same ones at two functions."""

    def wave(frequency: float, x: Tensor) -> Tensor:
        rates = torch.arange(1, 1 + x.shape[1]).to(x) * frequency
        phases = torch.arange(outputs.numel()).view(outputs).to(x)
        return frequency * ((x @ rates).view(-1, *[1] * len(outputs)) + phases).sin().add(2)

    first, second = (_linearised(partial(wave, frequency), residuals) for frequency in (1, 1.7))
    for name in residuals:
        ours, theirs = (torch.stack([t.coefficients for t in at[name]]) for at in (first, second))
        if ours.shape != theirs.shape or not ours.allclose(theirs):
            raise ValueError(
                f"The residual {name} is not linear, so its kernel depends on the solution. "
                "Pass a function to linearise it at, as in around=model."
            )
    return first
