"""A stack of continuous hidden layers."""

import copy
from collections.abc import Sequence
from typing import Literal, Self, TypeVar, get_args

import torch
from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.activations import ActivationName, activation_named
from zoo.layers.continuous_hidden import ContinuousHidden, PieceKind, continuous_layers
from zoo.layers.gaussian import Parameterization, Prior
from zoo.layers.ordering import smoothest_order
from zoo.layers.perceptron import Affine, Perceptron
from zoo.layers.reading import read_perceptron
from zoo.layers.stock import stock_layer
from zoo.models.registry import register, update_origin
from zoo.runtime.seeding import kept_generators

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
        parameterization: "ntk" scales in the forward pass. "mean-field" keeps one learning rate
            at any width, for SGD and for Adam. It is "mup" from a base of one piece and not of 32:
            the last layer's masses go as 1 / pieces, and its random output is small.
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
        parameterization: Parameterization | Literal["mean-field"] = "standard",
        w_std: float = 2**0.5,
        b_std: float = 0.1,
        features: int | Sequence[int] | None = None,
        correlation_length: float | None = None,
        roughness: float = 0.0,
        min_nodes: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(depth=depth)
        widths = _each("width", width, depth)
        activations: list[ActivationName] = _each("activation", activation, depth)
        between = widths[:-1] if features is None else _each("features", features, depth - 1)
        for name, sizes in ("width", widths), ("features", between):
            for size in sizes:
                require_positive(**{name: size})
        sizes = [in_features, *between, out_features]
        prior = Prior("mup" if parameterization == "mean-field" else parameterization, w_std, b_std)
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

    @classmethod
    def from_finite(cls, mlp: nn.Module) -> Self:
        """Return the continuous network, of constant pieces, that equals a trained finite one.

        Each unit becomes a piece. The order of a layer's units does not change its function, so
        they take that in which W(z) is smoothest: a short travelling salesman's path for the sum
        of |W(z[i + 1]) - W(z[i])|^2, with the bias as a last entry of W.

        Args:
            mlp: A chain of `Linear` layers and of the activations that this class has, with any
                BatchNorm or Dropout, as they act in eval mode. It is not changed.

        Returns:
            A model from `[batch, in_features]` to `[batch, out_features]`, on the MLP's device.

        Raises:
            ValueError: A layer, which the message names, has no continuous form.

        Example:
            >>> mlp, x = zoo.models.MLP(8, 3, width=32), torch.randn(5, 8)
            >>> torch.allclose(zoo.models.ContinuousMLP.from_finite(mlp)(x), mlp(x), atol=1e-4)
            True
        """
        finite = read_perceptron(mlp)
        activations = _activations_of(finite)
        affines, widths = finite.affines, [layer.size for layer in finite.hidden]
        for at in range(len(widths)):
            own, following = affines[at : at + 2]
            order = smoothest_order(torch.cat([own.matrix, own.bias[:, None]], 1))
            affines[at] = own.rows(order)
            affines[at + 1] = Affine(following.matrix[:, order], following.bias)
        sizes = affines[0].matrix.shape[1], len(finite.readout.bias)
        with kept_generators():
            model = cls(*sizes, _shortest(widths), len(widths), "constant", _shortest(activations))
        model.to(next(mlp.parameters()))
        # The features between two layers are the units themselves, so each W(z) is the MLP's own.
        readouts = [Affine.identity(width, finite.readout.bias) for width in widths[:-1]]
        layers = continuous_layers(model)
        for layer, *maps in zip(layers, affines, [*readouts, affines[-1]], strict=False):
            for linear, affine in zip((layer.knots, layer.readout), maps, strict=True):
                linear.load_state_dict({"weight": affine.matrix, "bias": affine.bias})
        return model.train(mlp.training)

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


def _activations_of(finite: Perceptron) -> list[ActivationName]:
    if any(layer.continuous for layer in finite.hidden):
        raise ValueError("from_finite takes Linear layers, and this model has a ContinuousHidden")
    if last := [name for name, *_ in finite.tail if name not in ("Flatten", "Unflatten")]:
        raise ValueError(f"A ContinuousMLP ends in an integral: leave out the last {last[0]}")
    names = {activation_named(name).module.__name__: name for name in get_args(ActivationName)}
    for at, layer in enumerate(finite.hidden):
        if layer.activation[0] not in names or layer.activation[1:] not in ((), ("none",)):
            raise ValueError(
                f"Hidden layer {at} has the activation {stock_layer(layer.activation)}, and a "
                f"continuous one takes {', '.join(names)}. zoo.resample takes the MLP as it is."
            )
    return [names[str(layer.activation[0])] for layer in finite.hidden]


def _each(name: str, given: Setting | Sequence[Setting], count: int) -> list[Setting]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"At this depth, {name} takes one value or {count}, and not {list(given)}")
    return list(given)


def _shortest(values: list[Setting]) -> Setting | tuple[Setting, ...]:
    return values[0] if len(set(values)) == 1 else tuple(values)
