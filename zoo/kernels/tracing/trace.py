"""From a recorded forward pass to a kernel program, by one rule for each call."""

import inspect
import math
import operator
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg

import zoo.kernels.rules  # noqa: F401 (registers them)
from zoo.errors import NoTwinError
from zoo.internals.functorch import untransformed
from zoo.internals.modules import unwrapped
from zoo.kernels.initialisation import bare_slot, initial_slots
from zoo.kernels.links import AFTER_LINK, LINKS, Link
from zoo.kernels.program.priors import Priors, Slot, slots
from zoo.kernels.program.registry import RULES, Call, Weight, key_of
from zoo.kernels.program.signal import Known, Signal, flat
from zoo.kernels.rules.linear_maps import Spectrum, position_map
from zoo.kernels.tracing.bottlenecks import require_wide
from zoo.kernels.tracing.recording import DROPOUTS, Recording

_ARITHMETIC = [*vars(operator).values(), *vars(math).values()]


class Trace:
    """A model of which every call has a rule, and every weight a distribution.

    Args:
        model: It is left unchanged.
        priors: The options that replace its layers' own.
        rank: Of the approximation to each continuous convolution.
        assume_wide: Do not refuse a narrow hidden layer.
        weights: What `described_weights` gave, in place of reading the model's values. A
            parameter that it leaves out is Gaussian, with its layer's default variance.
        drops_out: Keep the calls of `F.dropout`, which by default ignore the model's mode.

    Attributes:
        link: The model's last softmax, log-softmax or sigmoid, which the program leaves out.
    """

    def __init__(
        self,
        model: nn.Module,
        priors: Priors,
        rank: int | None,
        assume_wide: bool = True,
        weights: dict[str, list[Any]] | None = None,
        drops_out: bool = True,
    ) -> None:
        self.drops_out = drops_out
        with untransformed():
            self.recording, self.priors, self.rank = Recording(model), priors, rank
        self.checked: set[str] = set()
        """The kinds of input on which the recording has passed the trace check."""
        self._assume_wide = assume_wide or self.recording.is_ours
        self._require_rules()
        last = self._link_node()
        self.link: Link | None = LINKS[key_of(self.recording.target(last))] if last else None
        if weights is None:
            with untransformed():
                self._slots = initial_slots(model, priors, self.recording.called_paths())
                self._slots |= {path: _bare(model, path) for path in self.recording.bare_paths()}
        else:
            defaults = initial_slots(self.recording.model, priors)
            self._slots = {path: _gaussian(default) for path, default in defaults.items()}
            paths = weights.keys() & {*defaults, *self.recording.bare_paths()}
            self._slots |= {path: Slot(*weights[path]) for path in paths}
        self.recording.carry(self._slots)
        self.output(None)

    def described_weights(self) -> dict[str, list[Any]]:
        """Each parameter's distribution, by its path and as plain values."""
        return {path: list(astuple(slot)) for path, slot in self._slots.items()}

    def output(self, known: dict[str, Any] | None) -> Signal:
        """Apply the rules to the known values of a small batch, or check what can be without."""
        values = self._values(known)
        output = _checked_output(values.popitem()[1])
        if not self._assume_wide:
            require_wide(self.recording, values, output)
        return output

    def _values(self, known: dict[str, Any] | None) -> dict[fx.Node, object]:
        """Each node's, the output's last."""
        values: dict[fx.Node, Any] = {}
        from_data: set[fx.Node] = set()  # numbers that would differ in another batch
        link = self._link_node()
        for node in self.recording.graph.nodes:
            if node not in self.recording.weighted:
                value = known and known[node.name]
                is_read = node.target in ("item", "tolist") or from_data & {*node.all_input_nodes}
                if is_read and not isinstance(value, Tensor):
                    from_data.add(node)
                is_size = isinstance(value, int | float | torch.Size) and node not in from_data
                is_absent = known is not None and value is None
                given = [values[source] for source in node.all_input_nodes]
                is_constant = isinstance(value, torch.device | torch.dtype) or (
                    node.op != "placeholder"
                    and all(x.is_constant for x in given if isinstance(x, Known))
                )
                is_plain = is_size or is_absent
                values[node] = value if is_plain else Known(node.name, value, is_constant)
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return values | {node: args[0]}
            if node is link or (node.target in DROPOUTS and not self.drops_out):
                values[node] = values[node.all_input_nodes[0]]
                continue
            try:
                values[node] = self._apply(node, args, kwargs)
            except NoTwinError as reason:
                raise self._refusal(node, str(reason)) from None
            except (AttributeError, TypeError) as error:  # such as states in place of one tensor
                raise self._refusal(node, "its rule does not cover these arguments") from error
            except (ValueError, RuntimeError, IndexError) as error:
                raise ValueError(
                    f"The input does not fit {self.recording.name(node)}: {error}"
                ) from None
        raise NoTwinError("The model has no twin: its output depends on no weights.")

    def _link_node(self) -> fx.Node | None:
        """The softmax or sigmoid whose entries the model returns, if there is one."""
        node = self.recording.graph.output_node().args[0]
        while isinstance(node, fx.Node) and node.op.startswith("call") and node.all_input_nodes:
            key = key_of(self.recording.target(node))
            if key in LINKS and node in self.recording.weighted:
                return node if len(_readers(node)) == 1 else None
            if key not in {*AFTER_LINK, operator.getitem, nn.Flatten, nn.Identity}:
                break
            node = node.all_input_nodes[0]
        return None

    def _apply(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        result, given = self._ruled(node, args, kwargs), flat((args, kwargs))
        if isinstance(result, Weight) and len(_readers(node)) > 1:
            raise NoTwinError("it is used more than once, which ties its weights")
        is_final = any(isinstance(x, Signal) and x.is_final for x in given)
        if is_final and isinstance(result, Signal) and not result.is_final:
            raise NoTwinError(
                "it reads a sum over channels, a parameter that all channels share, or a layer "
                "with a correlation length. None widens, so they have a rule only at the output"
            )
        return result

    def _ruled(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.op == "get_attr":
            weight = self.recording.target(node)
            ids = torch.arange(weight.numel()).view(weight.shape)
            return Weight(weight, self._slots[str(node.target)], ids)
        if _is_about_shape(node):
            if any(_is_unknown(value) for value in flat((args, kwargs))):
                return Known(node.name, None)
            if isinstance(args[0], Signal) and args[0].layout:
                args = (args[0].layout.ids, *args[1:])
            elif isinstance(args[0], Weight | Spectrum):
                args = (args[0].ids if isinstance(args[0], Weight) else args[0].example, *args[1:])
            return self.recording.run(node, args, kwargs)
        target = self.recording.target(node)
        rule, call = RULES[key_of(target)], Call(target, self.priors, self.rank, self._assume_wide)
        if any(isinstance(value, Spectrum) for value in flat((args, kwargs))):
            rule = position_map
        try:
            inspect.signature(rule).bind(call, *args, **kwargs)
        except TypeError as error:
            raise NoTwinError(f"its rule does not cover these arguments ({error})") from None
        return rule(call, *args, **kwargs)

    def _require_rules(self) -> None:
        used: set[int] = set()
        for node in self.recording.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            target = self.recording.target(node)
            if node in self.recording.weighted and not node.meta.get("has_gradient", True):
                raise self._refusal(
                    node,
                    "it is in an autograd.Function, whose gradient no rule knows, or under "
                    "no_grad, for which requires_grad_(False) has a rule",
                )
            if node not in self.recording.weighted:
                continue
            if not (node.op == "get_attr" or key_of(target) in RULES or _is_about_shape(node)):
                raise self._refusal(node, "there is no infinite-width rule for it")
            weights = set(map(id, target.parameters())) if node.op == "call_module" else set()
            if node.op == "get_attr" and _readers(node):
                weights = {id(target)}
            if weights & used:
                raise self._refusal(node, "it is called more than once, which ties its weights")
            used |= weights

    def _refusal(self, node: fx.Node, reason: str) -> NoTwinError:
        return NoTwinError(f"No twin for {self.recording.name(node)}: {reason}.")


def _readers(node: fx.Node) -> list[fx.Node]:
    """The calls that read its values."""
    return [user for user in node.users if not _is_about_shape(user)]


def _bare(model: nn.Module, path: str) -> Slot:
    """The distribution of a parameter without a default. A recording's copy carries it."""
    *children, name = path.split(".")
    layer = unwrapped(model)
    for child in children:
        layer = unwrapped(layer.get_submodule(child))
    if name in (carried := vars(layer).get("initial_bare", {})):  # by `parameterize`
        return carried[name]
    try:
        if not (values := layer.get_parameter(name)).is_meta:
            return bare_slot(values, "it")
        if name not in slots(layer):
            raise NoTwinError("it has no values to be read")
    except NoTwinError as reason:
        raise NoTwinError(f"No twin for the parameter {path!r}: {reason}.") from None
    return slots(layer)[name]


def _gaussian(slot: Slot) -> Slot:
    return slot if slot.family == "constant" else replace(slot, family="normal")


def _checked_output(output: object) -> Signal:
    if not isinstance(output, Signal):
        raise NoTwinError("The model has no twin: it must return one tensor.")
    if output.offset and (base := output.unshifted()[0]).gaussians:  # the NNGP is a second moment
        steps = ((1.0, output.step),) if len(base.gaussians) == 1 else base.gaussians
        output = replace(output, gaussians=steps, offset=None)
    if not output.gaussians:
        raise NoTwinError(
            "The model has no twin: its output is not Gaussian. End it with a layer that has "
            "weights, and leave the last activation to the loss."
        )
    if output.normalised:
        raise NoTwinError(
            "The model has no twin: it normalises its outputs, or scales them by a trained gain, "
            "and they do not widen."
        )
    return output


def _is_about_shape(node: fx.Node) -> bool:
    """The node reads a tensor's shape, or computes with one."""
    if node.op == "call_method" and node.target in ("size", "dim"):
        return True
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim")
    inputs = node.all_input_nodes
    is_arithmetic = node.op == "call_function" and node.target in _ARITHMETIC
    return is_arithmetic and bool(inputs) and all(map(_is_about_shape, inputs))


def _is_unknown(value: object) -> bool:
    return value.layout is None if isinstance(value, Signal) else isinstance(value, Known)
