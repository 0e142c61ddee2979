"""Any multilayer perceptron, continuous or finite, as affine maps with hidden layers between."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.layers.continuous_hidden import ContinuousHidden
from zoo.layers.stock import StockLayer, sequential, stock_layer
from zoo.runtime.seeding import kept_generators


class Affine(NamedTuple):
    """The map x -> weight x + bias. A weight with one axis is a diagonal."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def identity(cls, size: int, like: Tensor) -> "Affine":
        return cls(like.new_ones(size), like.new_zeros(size))

    @property
    def matrix(self) -> Tensor:
        return self.weight if self.weight.ndim == 2 else self.weight.diag()

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, *self) if self.weight.ndim == 2 else x * self.weight + self.bias

    def then(self, other: "Affine") -> "Affine":
        """Return the map x -> other(self(x))."""
        if self.weight.ndim == 1:
            weight = other.weight * self.weight
        elif other.weight.ndim == 1:
            weight = other.weight[:, None] * self.weight
        else:
            weight = other.weight @ self.weight
        return Affine(weight, other(self.bias))

    def rows(self, index: Tensor) -> "Affine":
        return Affine(self.matrix[index], self.bias[index])


@dataclass(frozen=True)
class Hidden:
    """An affine map, and then an activation, or else a continuous layer with that activation."""

    affine: Affine
    activation: StockLayer
    continuous: ContinuousHidden | None = None

    @property
    def size(self) -> int:
        """The number of its units, or of its pieces."""
        return self.continuous.pieces if self.continuous else len(self.affine.bias)

    @property
    def is_finite(self) -> bool:
        """Whether `size` units are all that it has."""
        return self.continuous is None or self.continuous.kind == "constant"

    def activate(self, u: Tensor) -> Tensor:
        return stock_layer(self.activation)(u)

    def __call__(self, x: Tensor) -> Tensor:
        return (self.continuous or self.activate)(self.affine(x))

    def quadrature(self, nodes: int) -> tuple[Affine, Affine]:
        """Return the maps into and out of the units of a midpoint rule, or of a plain layer."""
        if self.continuous is None:
            return self.affine, Affine.identity(self.size, self.affine.bias)
        rows, masses = self.continuous.units(nodes)
        units = self.affine.then(Affine(rows[:, :-1], rows[:, -1]))
        return units, Affine(masses.T, self.continuous.offset)


@dataclass(frozen=True)
class Perceptron:
    """A network from `[n, inputs]` to `[n, outputs]`.

    Attributes:
        hidden: Its hidden layers.
        readout: The last affine map.
        head: What flattens the model's input, if anything does.
        tail: What follows the readout in the model, such as a softmax.
    """

    hidden: list[Hidden]
    readout: Affine
    head: list[StockLayer] = field(default_factory=list)
    tail: list[StockLayer] = field(default_factory=list)

    @property
    def affines(self) -> list[Affine]:
        return [*(layer.affine for layer in self.hidden), self.readout]

    def __call__(self, x: Tensor) -> Tensor:
        """Return the readout's values, without the `tail`."""
        for layer in self.hidden:
            x = layer(x)
        return self.readout(x)

    def with_affines(self, affines: list[Affine]) -> Self:
        """Return the finite network with these maps between its activations."""
        pairs = zip(affines[:-1], self.hidden, strict=True)
        hidden = [Hidden(affine, layer.activation) for affine, layer in pairs]
        return replace(self, hidden=hidden, readout=affines[-1])

    def finite(self, nodes: list[int]) -> Self:
        """Replace each continuous layer by the midpoint rule with its number of nodes."""
        into, out = zip(*map(Hidden.quadrature, self.hidden, nodes), strict=True)
        later = map(Affine.then, out, [*into[1:], self.readout])
        return self.with_affines([into[0], *later])

    def to_stock(self) -> nn.Sequential:
        """Return a finite one as an `nn.Sequential`, in eval mode."""
        layers = list(self.head)
        after = [[layer.activation] for layer in self.hidden] + [self.tail]
        for affine, following in zip(self.affines, after, strict=True):
            layers += [("Linear", len(affine.bias)), *following]
        with kept_generators():
            model = sequential(self.affines[0].weight.shape[-1], layers)
        linears = (layer for layer in model if isinstance(layer, nn.Linear))
        for linear, affine in zip(linears, self.affines, strict=True):
            linear.weight, linear.bias = (
                nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format))
                for values in (affine.matrix, affine.bias)
            )
        return model.eval()
