"""Reads a `Perceptron` from a model, by following a batch through torch's functions.

So it sees the weights as they act, whatever hooks, wrappers or parametrizations compute them.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo.internals.modules import unwrapped
from zoo.internals.pytree import tree_leaves
from zoo.layers.activations import activation_named
from zoo.layers.continuous_hidden import ContinuousHidden
from zoo.layers.perceptron import Affine, Hidden, Perceptron
from zoo.layers.precision import full_precision
from zoo.layers.stock import ACTIVATIONS, StockLayer, stock_layer

_RESHAPES = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
_COPIES = {"clone", "contiguous", "detach", "double", "float", "to", "type_as"}
_DROPOUTS = {"alpha_dropout", "dropout", "dropout1d"}
_BY_FEATURE = {"add", "batch_norm", "div", "mul", "neg", "rsub", "sub", "true_divide"}
_LINKS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}
_ACCEPTED = (
    "The model must be one chain of Linear or ContinuousHidden layers and torch's activations, "
    "with any BatchNorm, Dropout or Flatten. Pass the part of it that is."
)


class NotAPerceptronError(ValueError):
    """The model has a layer, which the message names, that no stock MLP can stand for."""


@torch.no_grad()
def read_perceptron(model: nn.Module, x: Tensor | None = None) -> Perceptron:
    """Return what a model computes in eval mode, in at least float32. The model stays as it is.

    Args:
        model: A chain of linear layers, continuous layers and activations, written in any way.
        x: Some of its inputs. Without them, it must take `[n, in_features]`.
    """
    model = unwrapped(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers: run it once, to set their sizes")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NotAPerceptronError("Cannot resample TorchScript. Pass the model that was scripted.")
    like = next(model.parameters(), torch.zeros(()))
    size = next((m.in_features for m in model.modules() if hasattr(m, "in_features")), 1)
    probe = like.new_ones(2, *([size] if x is None else x.shape[1:]))
    reader = _Reader(probe)
    with ExitStack() as stack:
        for path, module in model.named_modules():
            name = f"the layer {path!r} ({type(module).__name__})" if path else None
            reader.watch(module, name or type(module).__name__, stack)
        try:
            with reader:
                output = outputs_of(model, probe)
        except NotAPerceptronError:
            raise
        except Exception as error:  # the user's own code, which may fail in any way
            mend = f"Pass samples as x. {_ACCEPTED}" if x is None else "Are these its inputs?"
            raise reader.refusal(
                f"it fails on a batch {list(probe.shape)}: {error}", mend
            ) from None
    perceptron = reader.result(output, type(model).__name__)
    if not _is_the_same(perceptron, model, probe):
        raise reader.refusal(
            "its output is not that of its layers in a chain. It may draw noise in eval mode, "
            "depend on the batch, or go through a tensor's .T or .data"
        )
    return perceptron


def outputs_of(model: nn.Module, x: Tensor) -> Tensor:
    """Call a model in eval mode, and not by `eval()`, which a user's class may make do more."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        return model(x)


def _is_the_same(perceptron: Perceptron, model: nn.Module, probe: Tensor) -> bool:
    """Compare the two on another batch, since the reader takes all else for a constant."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(7, *probe.shape[1:], generator=generator, device="cpu").to(probe)
    with full_precision(x):
        ours = perceptron(x.flatten(1).to(perceptron.readout.bias))
        ours = nn.Sequential(*map(stock_layer, perceptron.tail))(ours)
        try:
            theirs = outputs_of(model, x).to(ours)
        except RuntimeError:  # it takes no other size of batch
            return False
    rounding = max(torch.finfo(probe.dtype).eps, torch.finfo(torch.float32).eps) ** (1 / 3)
    return not (ours - theirs).norm() > rounding * theirs.norm()  # NaN has a message of its own


class _Reader(TorchFunctionMode):
    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.current, self.derived = probe, {id(probe): probe}
        self.like = probe.to(torch.promote_types(probe.dtype, torch.float32))
        self.pending = Affine.identity(probe[0].numel(), self.like)
        """The affine map since the last hidden layer."""
        self.hidden: list[Hidden] = []
        self.head: list[StockLayer] = [("Flatten",)] if probe.ndim > 2 else []
        self.link: list[StockLayer] = []
        self.is_mixed = self.ends_in_activation = False
        """Whether weights have acted since the last activation, and whether nothing has."""
        self.places: list[str] = []
        self.continuous: ContinuousHidden | None = None
        """The layer that is running, into which it does not look."""

    def refusal(self, reason: str, mend: str = _ACCEPTED) -> NotAPerceptronError:
        place = self.places[-1] if self.places else "the model"
        return NotAPerceptronError(f"Cannot resample {place}: {reason}. {mend}")

    def watch(self, module: nn.Module, name: str, stack: ExitStack) -> None:
        """Keep track of the module that runs, and take a continuous layer as one step."""
        own = None
        if isinstance(module, ContinuousHidden):
            own = copy.deepcopy(module).to(self.like).eval().requires_grad_(False)

        def enter(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self.places.append(name)
            if own is not None:
                self._require_chain(inputs)
                self._require_vectors()
                self.continuous = own

        def leave(_: nn.Module, __: object, output: Tensor) -> None:
            if own is not None:
                self._add((activation_named(own.activation).module.__name__,), output, own)
                self._advance(output)
                self.continuous = None
            self.places.pop()

        stack.enter_context(module.register_forward_pre_hook(enter))
        stack.enter_context(module.register_forward_hook(leave, prepend=True))

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.derived]
        if self.continuous is not None or not given:
            return func(*args, **kwargs)
        name = func.__name__.strip("_")
        if name in ("get", "size", "dim", "len", "numel") or name.startswith("is_"):
            return func(*args, **kwargs)  # a tensor from here, such as x.T, is no longer followed
        self._require_chain(given)
        step = self._step_of(name, is_first=bool(args) and args[0] is self.current)
        output = func(*args, **kwargs)
        step(output, func, args, kwargs)
        self._advance(output)
        return output

    def result(self, output: object, name: str) -> Perceptron:
        self.places = [name]
        if output is not self.current:
            raise self.refusal("its output is not the one tensor that its last layer gives")
        hidden, readout, tail = self.hidden, self.pending, self.link
        if self.ends_in_activation:
            *hidden, last = hidden
            readout, tail = last.affine, [last.activation, *tail]
        if not hidden:
            raise self.refusal("it has no hidden layer")
        if (shape := tuple(self.current.shape[1:])) != (len(readout.bias),):
            tail = [*tail, ("Unflatten", 1, shape) if shape else ("Flatten", 0)]
        return Perceptron(hidden, readout, self.head, tail)

    def _require_chain(self, given: Any) -> None:
        if len(given) > 1 or any(value is not self.current for value in given):
            raise self.refusal("it has a skip connection or a branch")

    def _require_vectors(self) -> None:
        if self.current.shape[1:].numel() != self.current.shape[-1]:
            raise self.refusal("it acts on parts of a sample", "Pass each part as a row of x.")

    def _advance(self, output: Tensor) -> None:
        self.current = self.derived[id(output)] = output

    def _step_of(self, name: str, is_first: bool) -> Callable[..., None]:
        if name in _RESHAPES | _COPIES | _DROPOUTS and is_first:
            return self._keep
        if self.link:
            raise self.refusal(f"it applies {name} after a softmax")
        if name in ("linear", "matmul", "mm") and is_first:
            return self._mix
        if name in _BY_FEATURE and (is_first or "div" not in name):
            return self._rescale
        if name in ACTIVATIONS or name == "prelu":
            return self._activate
        if name in _LINKS:
            return self._normalise
        raise self.refusal(f"it applies {name}")

    def _keep(self, output: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        if kwargs.get("training") and kwargs.get("p"):
            raise self.refusal("its dropout stays on in eval mode", "Pass training=self.training.")
        if output.shape[:1] != (2,) or not output.is_floating_point():
            raise self.refusal(f"it turns a batch of 2 into {output.dtype} {list(output.shape)}")
        if func.__name__ in _RESHAPES and not (self.hidden or self.is_mixed):
            self.head = [("Flatten",)]

    def _mix(self, output: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        weight, bias = given["weight"], given.get("bias")
        self._require_vectors()
        if weight.ndim != 2:
            raise self.refusal("its weight is not a matrix")
        weight = (weight if func.__name__ == "linear" else weight.T).to(self.like)
        bias = weight.new_zeros(len(weight)) if bias is None else bias.to(weight)
        self._compose(Affine(weight, bias))
        self.is_mixed = True

    def _rescale(self, output: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        if kwargs.get("training"):
            raise self.refusal("it normalises by each batch's own statistics")
        if output.shape != self.current.shape:
            raise self.refusal(f"its {func.__name__} changes the shape")
        zeros = torch.zeros_like(output, requires_grad=True)
        with torch.enable_grad():
            at_zero = func(*(zeros.clone() if a is self.current else a for a in args), **kwargs)
            (slope,) = torch.autograd.grad(at_zero.sum(), zeros)
        self._compose(Affine(*(v.detach()[0].flatten().to(self.like) for v in (slope, at_zero))))

    def _activate(self, output: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        if not self.is_mixed:
            raise self.refusal("no Linear layer comes before it")
        if (name := func.__name__.strip("_")) == "prelu":
            if args[1].numel() > 1:
                raise self.refusal("each unit has a slope of its own")
            name, args = "leaky_relu", (args[0], args[1].item())
        kind = ACTIVATIONS[name]
        own = inspect.signature(kind).bind(*args[1:], **kwargs)
        own.arguments.pop("inplace", None)
        self._add((kind.__name__, *own.args), output)

    def _normalise(self, output: Tensor, func: Any, args: Any, kwargs: Any) -> None:
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        if output.ndim != 2 or axis not in (None, 1, -1):
            raise self.refusal(f"its {func.__name__} is not over a sample's outputs")
        self.link = [(_LINKS[func.__name__], -1)]

    def _compose(self, affine: Affine) -> None:
        self.pending, self.ends_in_activation = self.pending.then(affine), False

    def _add(
        self, activation: StockLayer, output: Tensor, layer: ContinuousHidden | None = None
    ) -> None:
        if self.link:
            raise self.refusal("it comes after a softmax")
        self.hidden.append(Hidden(self.pending, activation, layer))
        self.pending = Affine.identity(output[0].numel(), self.like)
        self.is_mixed, self.ends_in_activation = layer is not None, layer is None
