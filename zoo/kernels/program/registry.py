"""Rules by the layer or function that they describe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.kernels.program import ops
from zoo.kernels.program.priors import Priors, Slot
from zoo.kernels.program.signal import Known, Signal, require_channels
from zoo.kernels.program.terms import as_drawn

Rule = TypeVar("Rule", bound=Callable[..., object])
Target = Callable[..., object] | str
"""A module class, a function or a tensor method, or the dotted name of one."""

RULES: dict[object, Callable[..., Any]] = {}
NARROW = 16
"""Fewer channels than this are taken not to widen."""
NEVER_KNOWN: set[object] = set()
"""Calls whose rule applies even to values that no weight has touched."""


@dataclass(frozen=True, eq=False)
class Weight:
    """A trained parameter that the forward pass uses outside any layer, or a view of it."""

    parameter: Tensor
    slot: Slot
    ids: Tensor
    """Which of its entries each of the view's is."""


class Call(NamedTuple):
    """One call in a model's forward pass."""

    target: Any
    """The module, or the function; a tensor's method is given as its attribute of `Tensor`."""
    priors: Priors
    rank: int | None = None
    """Of the approximation to a continuous convolution's kernel MLP. None is exact."""
    assume_wide: bool = True
    """A narrow layer is not refused."""

    def apply(self, layer: nn.Module, *args: object, **kwargs: object) -> Any:
        """Apply the rule of another layer, such as one inside this one."""
        if key_of(layer) not in RULES:
            raise NoTwinError(f"it has a {type(layer).__name__}, for which there is no rule")
        return RULES[key_of(layer)](self._replace(target=layer), *args, **kwargs)

    def weighted(
        self, x: Signal, layer: nn.Module, channels: int, weight: str = "weight"
    ) -> Signal:
        """Apply a layer's weight across axis 1, and its bias, as they were drawn."""
        affine = self.priors.centred(layer, weight)
        weights, bias = (self.priors.slot(layer, name) for name in (weight, "bias"))
        affine = as_drawn(affine, x.step, weights, [bias])
        uniform = float(bias.variance) if bias.family == "uniform" else 0.0
        return replace(x.mixed(affine, layer, channels), uniform_bias=uniform).shifted(bias.mean)

    def linear(
        self,
        x: Signal | Known,
        weight: Tensor,
        variance: float,
        bias: Tensor | None = None,
        bias_variance: float = 0.0,
        axis: int = -1,
    ) -> Signal:
        """Apply independent Gaussian weights: K' = inputs variance K + bias_variance.

        Args:
            x: The input.
            weight: The layer's own parameter, `[outputs, inputs]`.
            variance: The variance with which each of its entries was drawn.
            bias: The layer's bias, `[outputs]`, if it has one.
            bias_variance: The variance of the bias's entries.
            axis: The axis of `x` that the weights mix.
        """
        x, (outputs, inputs) = x.along(axis), weight.shape
        require_channels(x, inputs)
        w_var, w_rate = self.priors.applied(Slot(variance, inputs)).terms(weight.requires_grad)
        b_var, b_rate = 0.0, 0.0
        if bias is not None:
            b_var, b_rate = self.priors.applied(Slot(bias_variance)).terms(bias.requires_grad)
        x = x.mixed(ops.Affine(w_var, b_var, w_rate, b_rate), weight, outputs)
        return x.rearranged(lambda ids: ids.movedim(1, axis))


def kernel_rule(*targets: Target) -> Callable[[Rule], Rule]:
    """Register the decorated function as the infinite-width rule of some layers or functions.

    A rule takes a `Call`, and then the arguments of the layer's `forward`. In place of each tensor
    it gets a `Signal` if weights have touched it, and otherwise a `Known`. It returns the output's
    `Signal`, or raises `NoTwinError` with the reason where it does not hold.

    Args:
        *targets: Module classes, functions or tensor methods. A class's rule does not apply to its
            subclasses. A target from a library that is slow to import is given by its dotted name.

    Returns:
        The decorator, which leaves the rule unchanged.

    Example:
        >>> class Doubled(torch.nn.Module):
        ...     def forward(self, x):
        ...         return 2 * x
        >>> @zoo.kernel_rule(Doubled)
        ... def doubled(call, x):
        ...     return x.scaled(2)
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(targets, function))
        return function

    return register


def without_rule(*targets: Target, reason: str = "there is no infinite-width rule for it") -> None:
    """Refuse these targets by name. They may still run on what no weight has touched."""

    def refuse(*_: object, **__: object) -> Signal:
        raise NoTwinError(reason)

    kernel_rule(*targets)(refuse)


def key_of(target: object) -> object:
    """What a module or a function is registered under."""
    kind = type(target) if isinstance(target, nn.Module) else target
    name = f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    return name if name in RULES else kind
