"""A stack of continuous hidden layers."""

import copy
from collections.abc import Sequence
from typing import Self, TypeVar

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.activations import ActivationName
from zoo.layers.continuous_hidden import ContinuousHidden, PieceKind, continuous_layers
from zoo.layers.gaussian import Parameterization, Prior
from zoo.models.registry import register, update_origin

Setting = TypeVar("Setting")


@register("continuous-mlp")
class ContinuousMLP(nn.Module):
    """A stack of `ContinuousHidden` layers, each of which takes the integrals of the one before.

    A layer computes the integral over z in [0, 1] of a(z) g(W(z) x + b(z)), plus a bias. The model
    maps `[batch, in_features]` to `[batch, out_features]`.

    Args:
        in_features: Length of an input vector.
        out_features: Length of an output vector.
        width: Pieces in each layer: one number, or one for each.
        depth: Number of continuous layers.
        weight: The form of the weight function.
        activation: The activation under the integral, or one for each layer.
        parameterization: "ntk" scales in the forward pass. "mup" is the mean-field
            parameterization, which keeps one learning rate at any width.
        w_std: Initial standard deviation of the weights, times the root of their fan-in.
        b_std: Initial standard deviation of the biases.
        features: Outputs of each layer but the last, or one number for all. By default its pieces.
        correlation_length: Of the prior along z. By default the pieces are independent.
        roughness: The weight of the layers' `penalty`, which our tasks add to the loss.
        min_nodes: Train with random quadratures, of at least so many nodes.

    Example:
        >>> model = zoo.models.ContinuousMLP(8, 3, width=64, depth=2, features=16, weight="spline")
        >>> model.refine(4)(torch.randn(5, 8)).shape
        torch.Size([5, 3])
    """

    view = "vector"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int | Sequence[int] = 256,
        depth: int = 1,
        weight: PieceKind = "affine",
        activation: ActivationName | Sequence[ActivationName] = "tanh",
        parameterization: Parameterization = "standard",
        w_std: float = 2**0.5,
        b_std: float = 0.1,
        features: int | Sequence[int] | None = None,
        correlation_length: float | None = None,
        roughness: float = 0.0,
        min_nodes: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(depth=depth)
        widths, activations = _each("width", width, depth), _each("activation", activation, depth)
        between = widths[:-1] if features is None else _each("features", features, depth - 1)
        for name, sizes in ("width", widths), ("features", between):
            for size in sizes:
                require_positive(**{name: size})
        sizes, prior = [in_features, *between, out_features], Prior(parameterization, w_std, b_std)
        self.layers = nn.Sequential()
        for at in range(depth):
            layer = ContinuousHidden(
                sizes[at],
                sizes[at + 1],
                widths[at],
                weight,
                activations[at],
                prior=prior,
                correlation_length=correlation_length,
                roughness=roughness,
                min_nodes=min_nodes,
            )
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def refine(self, factor: int = 2) -> Self:
        """Return a copy that has each piece cut into `factor`: see `with_width`."""
        require_positive(factor=factor)
        widths = [factor * layer.pieces for layer in continuous_layers(self)]
        return self.with_width(_shortest(widths))

    def with_width(self, width: int | Sequence[int]) -> Self:
        """Return a copy with these pieces and the same features, which trains on, saves and loads.

        More pieces give the same output, as `ContinuousHidden.with_pieces` explains.
        """
        layers, other = continuous_layers(self), copy.deepcopy(self)
        for at, pieces in enumerate(_each("width", width, len(layers))):
            other.layers[at] = layers[at].with_pieces(pieces)
        between = [layer.out_features for layer in layers[:-1]]
        update_origin(other, width=width, **({"features": _shortest(between)} if between else {}))
        return other


def _each(name: str, given: Setting | Sequence[Setting], count: int) -> list[Setting]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count  # type: ignore[list-item]
    if len(given) != count:
        raise ValueError(f"At this depth, {name} takes one value or {count}, and not {list(given)}")
    return list(given)


def _shortest(sizes: list[int]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)
