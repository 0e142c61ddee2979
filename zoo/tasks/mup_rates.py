"""muP's learning rates, for any optimiser of SGD's or Adam's kind."""

import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Literal, TypeVar, get_args

from torch import Tensor, nn, optim
from torch.optim import Optimizer

from zoo.layers.continuous_hidden import continuous_layers
from zoo.layers.gaussian import Gaussian
from zoo.layers.mup import Ratios, own_ratios, ratios_of
from zoo.runtime.documents import Document

Rule = Literal["sgd", "adam", "adamw"]
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_ADAPTIVE = optim.Adam, optim.Adamax, optim.NAdam, optim.RMSprop, optim.Adagrad, optim.SparseAdam


def with_mup_rates(
    optimizer: AnyOptimizer, model: nn.Module, like: Rule | None = None
) -> AnyOptimizer:
    """Let an optimiser step each parameter of a muP model at its own rate. Our tasks do this.

    With a parameter's fan-in i times the base model's, and its fan-out o times, the factors are:

        SGD:   lr o / i,  weight_decay i / o
        Adam:  lr / i,    weight_decay i / o,  eps / o
        AdamW: lr / i,    weight_decay i,      eps / o

    In a network that is m times as wide, (i, o) is (1, m) for the first layer, biases and gains,
    (m, m) for hidden layers, and (m, 1) for the readout. Adamax, NAdam, RMSprop, Adagrad and
    SparseAdam scale as Adam.

    The parameters are grouped by these factors only within `step`. So `param_groups` keeps the
    base model's settings, and any scheduler or checkpoint works as it does without muP.

    Args:
        optimizer: It is changed in place. Call this for each new one, also before you resume.
        model: From `parameterize(model, "mup")`, or one of ours with `parameterization="mup"`. A
            continuous layer that was refined r times has r times its o, also without muP. Any other
            model leaves the optimiser as it is.
        like: The rule for a class that is not torch's SGD, Adam or their kin. "adam" suits steps
            that ignore the gradient's scale, and "adamw" such steps with decoupled weight decay.

    Returns:
        The optimiser.

    Raises:
        ValueError: The optimiser's rule is not known.

    Example:
        >>> model = zoo.models.MLP(8, 1, width=1024, parameterization="mup")
        >>> optimizer = zoo.with_mup_rates(torch.optim.Adam(model.parameters(), 0.01), model)
    """
    if like not in (None, *get_args(Rule)):
        raise ValueError(f"like must be 'sgd', 'adam' or 'adamw', not {like!r}")
    for path, layer in model.named_modules():
        is_asked = isinstance(layer, Gaussian) and layer.prior.parameterization == "mup"
        if is_asked and not own_ratios(layer):
            raise ValueError(
                f"The layer {path!r} has the prior 'mup', and alone cannot know how it widens. "
                "Pass the model through zoo.parameterize(model, 'mup')."
            )
    ratios = {model.get_parameter(path): own for path, own in ratios_of(model).items()}
    # A refined layer is stable under any optimiser, so an unknown one is no error.
    if ratios or like or isinstance(optimizer, (optim.SGD, *_ADAPTIVE)):
        for weight, factor in _refined(model):
            fan_in, fan_out = ratios.get(weight, Ratios())
            ratios[weight] = Ratios(fan_in, fan_out * factor)
    if not ratios:
        return optimizer
    if "_mup" not in vars(optimizer):
        vars(optimizer)["_mup"] = like or _rule_of(optimizer), {}
        vars(optimizer)["step"] = MethodType(_in_groups(optimizer.step), optimizer)
    rule, known = vars(optimizer)["_mup"]
    vars(optimizer)["_mup"] = like or rule, known | ratios
    return optimizer


def _refined(model: nn.Module) -> Iterator[tuple[nn.Parameter, float]]:
    """Yield the parameters that `refine` has cut, with the factor by which their gradients fell."""
    for layer in continuous_layers(model):
        for name, weight in layer.named_parameters() if layer.refinement is not None else ():
            if name in ("knots.weight", "knots.bias", "readout.weight"):
                yield weight, float(layer.refinement)  # type: ignore[arg-type]


def _rule_of(optimizer: Optimizer) -> Rule:
    if isinstance(optimizer, optim.SGD):
        return "sgd"
    if isinstance(optimizer, _ADAPTIVE):
        return "adamw" if optimizer.defaults.get("decoupled_weight_decay") else "adam"
    raise ValueError(
        f"muP has no rates for {type(optimizer).__name__}. Take SGD, Adam or AdamW, or say which "
        "of them it scales like: zoo.with_mup_rates(optimizer, model, like='adamw')."
    )


def _in_groups(step: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(getattr(step, "__func__", step))  # a scheduler looks for its mark there
    def stepping(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        rule, ratios = vars(optimizer)["_mup"]
        groups = optimizer.param_groups
        parts = [(group, part) for group in groups for part in _split(group, rule, ratios)]
        optimizer.param_groups = [part for _, part in parts]
        try:
            return step(*args, **kwargs)
        finally:
            optimizer.param_groups = groups
            for group, part in parts:  # some optimisers count their steps there
                group |= {k: part[k] for k in part.keys() - {"params", *_factors(rule, Ratios())}}

    return stepping


def _split(group: Document, rule: Rule, ratios: dict[Tensor, Ratios]) -> Iterator[Document]:
    alike: dict[Ratios, list[Tensor]] = {}
    for weight in group["params"]:
        alike.setdefault(ratios.get(weight, Ratios()), []).append(weight)
    for own, weights in alike.items():
        factors = _factors(rule, own)
        scaled = {key: group[key] * factors[key] for key in factors.keys() & group.keys()}
        yield group | scaled | {"params": weights}


def _factors(rule: Rule, ratios: Ratios) -> dict[str, float]:
    """An entry's gradient goes as 1 / fan-out, and its step should go as 1 / fan-in."""
    fan_in, fan_out = ratios
    if rule == "sgd":
        return {"lr": fan_out / fan_in, "weight_decay": fan_in / fan_out}
    decay = fan_in if rule == "adamw" else fan_in / fan_out
    return {"lr": 1 / fan_in, "weight_decay": decay, "eps": 1 / fan_out}
