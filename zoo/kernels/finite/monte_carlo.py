"""The kernels of any architecture, as the mean over random networks of finite width."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.kernels.finite.empirical import TangentKernels, differentiating
from zoo.kernels.finite.modes import Replica, by_sample, sharing_copy
from zoo.kernels.finite.readout import is_isotropic, readout_of, replaced
from zoo.kernels.inputs import as_input, as_inputs, dtype_of
from zoo.kernels.kernel import Kernel, Kernels
from zoo.kernels.parameterized import parameterize
from zoo.kernels.program.priors import Priors
from zoo.runtime.progress import progress_bar
from zoo.runtime.seeding import kept_generators

_SURVEYED = 16  # networks, whose last weights show how they are drawn
_BATCH = 256


class Estimates(Kernels):
    """`stderr` holds both kernels' standard errors. They do not cover the finite width's bias."""

    stderr: Kernels


class MonteCarloKernel(Kernel):
    """The mean of both kernels over random networks, each in the mode that it is built in.

    Every call uses the same networks, and batch statistics from x2, so its matrices fit together.
    """

    method = "monte_carlo"

    def __init__(
        self,
        factory: Callable[[], nn.Module],
        priors: Priors,
        samples: int,
        seed: int,
        progress: bool,
    ) -> None:
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(
                "Monte Carlo takes a function that builds the model, such as `lambda: Net(512)`, "
                "since resetting a module does not repeat its own initialisation"
            )
        if samples < 2:
            raise ValueError(f"A standard error needs at least 2 samples, not {samples}")
        if priors.is_differentiable:
            raise ValueError("Monte Carlo takes w_std and b_std as numbers, not tensors")
        self._factory, self._priors, self.progress = factory, priors, progress
        self._seeds = range(seed * samples, (seed + 1) * samples)
        self._marks: dict[int, list[complex]] = {}  # a few weights of each seed's network
        self._readout: list[str] | None = None

    def __call__(
        self,
        x1: Inputs,
        x2: Inputs | None = None,
        *,
        dtype: torch.dtype | None = None,
        against: Inputs | None = None,
    ) -> Estimates:
        x1, x2 = as_inputs(x1, x2)
        sides = [x1] if x2 is None else [x1, x2]
        reference = sides[-1] if against is None else as_input(against, "against")
        copies = chain([3], repeat(1))  # at first, the mean and the variance need room too
        draws = self._draws(lambda net: net.between(sides, reference, next(copies)), reference)
        return self._mean(draws, dtype or dtype_of(x1))

    def diagonal(
        self, x: Inputs, *, dtype: torch.dtype | None = None, against: Inputs | None = None
    ) -> Estimates:
        x = as_input(x, "x")
        reference = x if against is None else as_input(against, "against")
        draws = self._draws(lambda network: network.diagonal(x, reference), reference)
        return self._mean(draws, dtype or dtype_of(x))

    def approximation_error(self, x: Inputs) -> float:
        """Return the largest standard error on the first two samples, over the largest entry."""
        found = self(batches.take(as_input(x, "x"), slice(2)), dtype=torch.float64)
        pairs = zip(found.stderr, found, strict=True)
        return max((error.max() / mean.abs().max()).item() for error, mean in pairs)

    def _draws(self, measure: Callable[["_Draw"], Tensor], x: Inputs) -> Iterator[Tensor]:
        if self._readout is None:
            self._readout = self._surveyed(x)
        for seed in progress_bar("Networks", self._seeds, shown=self.progress):
            with self._drawn(seed, x) as network:
                self._require_repeatable(network, seed)
                draw = measure(_Draw(network, x, self._readout))
            yield draw
            del draw  # before the next is made

    def _surveyed(self, x: Inputs) -> list[str]:
        """Name the last weights over which the NNGP's mean is exact. There may be none."""
        with self._drawn(self._seeds[0], x) as network:
            replica = Replica(network, x)
            for weight in filter(Tensor.is_floating_point, replica.parameters()):
                weight.requires_grad_()
            draws = {name: [replica.model.get_parameter(name)] for name in readout_of(replica)}
        for seed in self._seeds[1:_SURVEYED] if draws else ():
            with self._drawn(seed, x) as network:
                weights = dict(sharing_copy(network).named_parameters())
            for name, found in list(draws.items()):
                if name in weights and weights[name].shape == found[0].shape:
                    found.append(weights[name])
                else:  # the architecture is random too
                    del draws[name]
        return [name for name, found in draws.items() if is_isotropic(found)]

    @contextmanager
    def _drawn(self, seed: int, x: Inputs) -> Iterator[nn.Module]:
        device = batches.values_of(x).device
        with differentiating(), kept_generators(seed, device):
            yield self._built().to(device)

    def _built(self) -> nn.Module:
        network, priors = self._factory(), self._priors
        if not isinstance(network, nn.Module):
            raise TypeError(f"The function must return a module, not {type(network).__name__}")
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise ValueError("The model has lazy layers: let the function run it once")
        if priors != Priors():
            network = parameterize(network, priors.parameterization, priors.w_std, priors.b_std)
        return network

    def _require_repeatable(self, network: nn.Module, seed: int) -> None:
        mark = [n for weight in network.parameters() for n in weight.flatten()[:8].tolist()]
        if mark == self._marks.get(seed - 1):
            raise ValueError("The function must draw new weights at each call, and set no seed")
        if mark != self._marks.setdefault(seed, mark):
            raise ValueError(
                "The function built another network from the same seed, so its matrices would not "
                "fit together. Let it draw from the global generator of torch, NumPy or Python."
            )

    def _mean(self, draws: Iterator[Tensor], dtype: torch.dtype) -> Estimates:
        mean, count = next(draws), 1
        squares = torch.zeros_like(mean)
        for draw in draws:  # Welford's update, in place
            count += 1
            mean.add_(draw.sub_(mean), alpha=1 / count)
            squares.addcmul_(draw, draw, value=(count - 1) / count)
            del draw
        estimates = Estimates(*mean.to(dtype))
        estimates.stderr = Kernels(*squares.div_((count - 1) * count).sqrt_().to(dtype))
        return estimates


class _Draw:
    """One network's NNGP and NTK. `readout` names the weights that the NNGP is the mean over."""

    def __init__(self, network: nn.Module, x: Inputs, readout: list[str]) -> None:
        self._replica = replica = Replica(network, x)
        rates: dict[Tensor, float] = {
            weight: 1.0 for weight in replica.parameters() if weight.requires_grad
        }
        last = [replica.model.get_parameter(name).requires_grad_() for name in readout]
        self._variances = {w: w.detach().double().square().mean().item() for w in last}
        # Products in float64 keep a faint signal, which the features hold at the root of its size.
        self._tangent = TangentKernels(replica, [self._variances, rates], torch.float64)

    def between(self, sides: list[Inputs], reference: Inputs, copies: int) -> Tensor:
        kernels = self._tangent.between(sides, reference, copies=copies)
        rests = self._rests(sides, reference)
        kernels[0].addmm_(rests[0], rests[-1].T, alpha=1 / rests[0].shape[1])
        return kernels

    def diagonal(self, x: Inputs, reference: Inputs) -> Tensor:
        kernels = self._tangent.diagonal(x, reference)
        kernels[0] += self._rests([x], reference)[0].square().mean(1)
        return kernels

    def _rests(self, sides: list[Inputs], reference: Inputs) -> list[Tensor]:
        """The sides' outputs without the readout's weights: a last layer's bias, or everything."""
        replica = self._replica

        def in_parts(x: Inputs) -> Tensor:
            parts = batches.split(x, _BATCH)
            return torch.cat([by_sample(replica(part), part).detach() for part in parts])

        with replaced(replica, {weight: torch.zeros_like(weight) for weight in self._variances}):
            is_coupled = self._tangent.is_coupled
            outputs = replica.outputs(sides, reference) if is_coupled else map(in_parts, sides)
            return [y.detach().double() for y in outputs]
