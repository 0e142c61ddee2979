"""A finite network's own NTK."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.kernels.finite.contraction import Factors, products
from zoo.kernels.finite.gradients import Gradients, Irregular, of_samples
from zoo.kernels.finite.modes import Replica
from zoo.kernels.ieee import ieee_float32
from zoo.kernels.inputs import as_inputs
from zoo.runtime.memory import require_memory

_NUMBERS = 2**26  # held at once for each side
_TILE = 512  # samples of each side, whose gradients are multiplied at once
_DIAGONAL_SAMPLES = 32
_REMEDY = "Use fewer samples or outputs."

_Side = Callable[[slice, range], list[Factors]]
"""Gives the factors of some samples, for each of some outputs."""


def empirical_ntk(
    model: nn.Module, x1: Inputs, x2: Inputs | None = None, *, block: bool = False
) -> Tensor:
    """Return a network's NTK: the mean over its outputs k of df_k(x1)/dw . df_k(x2)/dw.

    The sum is over the parameters w that require gradients. The model runs in its own mode, without
    dropout, and is left as it was. Batch normalisation in training mode takes its statistics from
    x2, or from x1 alone, and the gradients pass through them.

    Args:
        model: Any module that returns one tensor.
        x1: The samples of the rows, `[n1, ...]`.
        x2: The samples of the columns, `[n2, ...]`. By default they are x1.
        block: Return df_k(x1)/dw . df_l(x2)/dw for all pairs of outputs.

    Returns:
        The kernel, `[n1, n2]`, or with `block` `[n1, n2, outputs, outputs]`.

    Example:
        >>> zoo.empirical_ntk(nn.Linear(4, 2), torch.randn(5, 4), block=True).shape
        torch.Size([5, 5, 2, 2])
    """
    x1, x2 = as_inputs(x1, x2)
    with differentiating():
        replica = Replica(model, x1 if x2 is None else max(x1, x2, key=batches.count))
        sides = [x1] if x2 is None else [x1, x2]
        return TangentKernels(replica).between(sides, sides[-1], block)[0]


@contextmanager
def differentiating() -> Iterator[None]:
    """Undo the caller's inference mode, TF32 and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), ieee_float32():
        yield


class TangentKernels:
    """Kernels sum_w c_w df(x1)/dw . df(x2)/dw of one network, from one pass over its gradients.

    Args:
        replica: The network.
        weightings: For each kernel, the c_w of the parameters that it sums over. By default there
            is one, the NTK.
        dtype: That of the products. By default it is the network's, and at least float32.
        by_point: The output has a row for each point of a cloud, and so have the kernels.
    """

    def __init__(
        self,
        replica: Replica,
        weightings: Sequence[Mapping[Tensor, float]] | None = None,
        dtype: torch.dtype | None = None,
        by_point: bool = False,
    ) -> None:
        self._replica, self._by_point = replica, by_point
        self._gradients = Gradients(replica, replica.example, replica.takes_statistics or by_point)
        if by_point:
            self._gradients.outputs = replica(replica.example)[0].numel()
        weights = self._gradients.weights
        self._weightings = [
            {id(weight): factor for weight, factor in weighting.items()}
            for weighting in weightings or [dict.fromkeys(weights, 1.0)]
        ]
        self._dtype = dtype or torch.promote_types(weights[0].real.dtype, torch.float32)

    @property
    def is_coupled(self) -> bool:
        """Whether a sample's output depends on the others in its batch."""
        return self._gradients.is_coupled

    def between(
        self, sides: Sequence[Inputs], reference: Inputs, block: bool = False, copies: int = 1
    ) -> Tensor:
        """Return `[kernels, n1, n2]`, and with `block` two more axes for the outputs.

        Args:
            sides: The rows' samples, then the columns' unless they are the same.
            reference: The samples that give the batch statistics.
            block: Pair all outputs, in place of the mean over matching ones.
            copies: So many results must fit in memory, for a caller who will hold further ones.
        """
        found = self._sides(sides, reference)
        counts = self._rows(sides[0]), self._rows(sides[-1])
        return self._retried(partial(self._contracted, found[0], found[-1], *counts, block, copies))

    def diagonal(self, x: Inputs, reference: Inputs) -> Tensor:
        """Return `[kernels, n]`, for the batch statistics of `reference`."""
        (side,), count, parts = self._sides([x], reference), self._rows(x), []
        for start in range(0, count, _DIAGONAL_SAMPLES):
            part, size = partial(_from, side, start), min(_DIAGONAL_SAMPLES, count - start)
            square = self._retried(partial(self._contracted, part, part, size, size))
            parts.append(square.diagonal(0, 1, 2))
        return torch.cat(parts, 1)

    def _rows(self, x: Inputs) -> int:
        return len(batches.values_of(x)) if self._by_point else batches.count(x)

    def _retried(self, contract: Callable[[], Tensor]) -> Tensor:
        with suppress(Irregular):
            return contract()
        self._gradients.forget_layers()
        return contract()

    def _sides(self, sides: Sequence[Inputs], reference: Inputs) -> list[_Side]:
        gradients = self._gradients
        wholes = sides
        if self.is_coupled:
            count = sum({id(x): batches.count(x) for x in (*sides, reference)}.values())
            what = f"One batch of {count:,} samples that depend on each other"
            require_memory(gradients.graph_bytes(count), gradients.weights[0].device, what, _REMEDY)
            wholes = self._replica.outputs(sides, reference, self._by_point)

        def factors(whole: Any, samples: slice, outputs: range) -> list[Factors]:
            if self.is_coupled:
                return gradients.of_outputs(whole[samples], outputs)
            return gradients.of(batches.take(whole, samples), outputs)

        return [partial(factors, whole) for whole in wholes]

    def _contracted(
        self, rows: _Side, columns: _Side, n1: int, n2: int, block: bool = False, copies: int = 1
    ) -> Tensor:
        symmetric, count, size = rows is columns, self._gradients.outputs, self._gradients.size
        shape = len(self._weightings), n1, n2, *[count] * 2 * block
        # Fewer outputs at a time cost a forward pass each, and fewer samples far more: most of all
        # where each takes a backward pass through the whole batch.
        numbers = _NUMBERS * (4 if self.is_coupled else 1)
        group = count if block else min(max(numbers // (size * max(n1, n2)), 1), count)
        step, device = max(numbers // (size * group), 1), self._gradients.weights[0].device
        held = [min(step, samples) for samples in (n1, n2 - step * symmetric) if samples > 0]
        needed = copies * math.prod(shape) * self._dtype.itemsize + self._workspace(held, group)
        require_memory(needed, device, f"The NTK of {n1:,} by {n2:,} samples", _REMEDY)
        kernels = torch.zeros(shape, dtype=self._dtype, device=device)
        for first, row in product(range(0, count, group), range(0, n1, step)):
            ours, outputs = slice(row, min(row + step, n1)), range(count)[first : first + group]
            left = rows(ours, outputs)
            for column in range(row if symmetric else 0, n2, step):
                theirs = slice(column, min(column + step, n2))
                right = left if symmetric and row == column else columns(theirs, outputs)
                mirror = kernels[:, theirs, ours] if symmetric else None
                self._add_products(left, right, kernels[:, ours, theirs], mirror)
                del right  # before the next is made
            del left
        return kernels

    def _add_products(
        self, left: list[Factors], right: list[Factors], out: Tensor, mirror: Tensor | None
    ) -> None:
        """Add the products to `out`, tile by tile, and their transpose to `mirror`."""
        product_of = partial(products, weightings=self._weightings, dtype=self._dtype)
        is_block = out.ndim > 3
        side = max(2 * _TILE // len(left), _TILE // 4) if is_block else _TILE
        for row, column in product(*(range(0, count, side) for count in out.shape[1:3])):
            if left is right and column < row:
                continue
            ours, theirs = slice(row, row + side), slice(column, column + side)
            firsts = of_samples(left, ours)
            seconds = firsts if left is right and row == column else of_samples(right, theirs)
            if is_block:
                by_left = [torch.stack([product_of([a], [b]) for b in seconds], 3) for a in firsts]
                tile = torch.stack(by_left, 3)
            else:
                tile = product_of(firsts, seconds) / self._gradients.outputs
            out[:, ours, theirs].add_(tile)
            if mirror is not None and not (left is right and row == column):
                tile = tile.transpose(1, 2)
                mirror[:, theirs, ours].add_(tile.mT if is_block else tile)

    def _workspace(self, counts: list[int], outputs: int) -> int:
        """Return the bytes that the gradients of so many samples of each side take."""
        gradients, rows = self._gradients, min(max(counts), _TILE)
        multiplying = 6 * len(self._weightings) * rows**2 * self._dtype.itemsize
        if self._dtype != gradients.weights[0].real.dtype:  # each factor is cast for its product
            multiplying += 2 * rows * gradients.widest * self._dtype.itemsize
        held = sum(gradients.factor_bytes(count, outputs) for count in counts)
        return held + max(multiplying, gradients.passing_bytes(max(counts), outputs))


def _from(side: _Side, start: int, samples: slice, outputs: range) -> list[Factors]:
    return side(slice(start + samples.start, start + samples.stop), outputs)
