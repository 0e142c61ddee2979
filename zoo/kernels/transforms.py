"""Kernels under `torch.func`, whose tensors allow neither checks of their values nor new leaves."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from zoo.data import batches
from zoo.internals.functorch import is_batched, is_transformed
from zoo.internals.pytree import tree_flatten, tree_unflatten

Method = TypeVar("Method", bound=Callable[..., Any])
Function = Callable[..., tuple[Tensor, ...]]


def plain_values(batch: batches.Inputs) -> batches.Inputs:
    """The batch as it is outside all transforms, without gradients. Call it `untransformed`."""
    return batches.map_tensors(lambda x: torch.func.debug_unwrap(x).detach(), batch)


def looped_under_vmap(method: Method) -> Method:
    """A kernel's checks, tiles and precision follow its inputs' values, so `vmap` takes turns."""

    @wraps(method)
    def call(kernel: Any, *args: object, **kwargs: object) -> Any:
        if not is_transformed():
            return method(kernel, *args, **kwargs)
        leaves, layout = tree_flatten((args, kwargs))
        if not any(map(is_batched, leaves)):
            return method(kernel, *args, **kwargs)
        if kernel._trace.priors.is_differentiable:
            raise ValueError("Under vmap, w_std and b_std can have no gradient. Use a loop.")
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        kinds = []

        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            args, kwargs = tree_unflatten(_with(leaves, places, tensors), layout)
            result = method(kernel, *args, **kwargs)
            if not isinstance(result[0], Tensor):
                raise ValueError("Under vmap, a model's outputs can have no positions. Use a loop.")
            kinds.append(type(result))
            return tuple(part.clone() for part in result)

        results = _Looped.apply(function, *(leaves[at] for at in places))
        return kinds[0](*results)

    return call  # type: ignore[return-value]


class _Looped(torch.autograd.Function):
    """A function that `vmap` calls for each item. So it does its derivatives, of any order."""

    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: object) -> None:
        ctx.function, *tensors = inputs
        ctx.places = [at for at, tensor in enumerate(tensors) if tensor.is_floating_point()]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def vmap(info: Any, axes: tuple, function: Function, *tensors: Tensor) -> tuple[Any, int]:
        def item(index: int) -> list[Tensor]:
            pairs = zip(tensors, axes[1:], strict=True)
            return [x if axis is None else x.select(axis, index) for x, axis in pairs]

        results = (_Looped.apply(function, *item(index)) for index in range(info.batch_size))
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        count = len(tensors := ctx.saved_tensors)

        def pull(function: Function, primals: tuple, vectors: tuple) -> Any:
            outputs, pulled = torch.func.vjp(function, *primals)[:2]
            return pulled(tuple(map(Tensor.type_as, vectors, outputs)))

        derivative = partial(_derivative, pull, ctx.function, ctx.places, count)
        found = _Looped.apply(derivative, *tensors, *gradients)
        return None, *_with([None] * count, ctx.places, found)

    @staticmethod
    def jvp(ctx: Any, _: object, *tangents: Tensor) -> tuple[Tensor, ...]:
        def push(function: Function, primals: tuple, vectors: tuple) -> Any:
            # As the transpose of the backward pass, since forward mode does not nest in itself.
            outputs, pulled = torch.func.vjp(function, *primals)[:2]
            return torch.func.vjp(pulled, outputs)[1](vectors)[0]

        tensors = ctx.saved_tensors
        derivative = partial(_derivative, push, ctx.function, ctx.places, len(tensors))
        return _Looped.apply(derivative, *tensors, *(tangents[at] for at in ctx.places))


def _derivative(
    product: Callable[..., Any], function: Function, places: list[int], count: int, *given: Tensor
) -> tuple[Tensor, ...]:
    """A product with the Jacobian in the arguments at `places`. After `count` come its vectors."""
    tensors = list(given[:count])
    primals = tuple(tensors[at] for at in places)
    return product(lambda *moved: function(*_with(tensors, places, moved)), primals, given[count:])


def _with(values: list[Any], places: list[int], others: Iterable[Tensor]) -> list[Any]:
    replaced = dict(zip(places, others, strict=True))
    return [replaced.get(at, value) for at, value in enumerate(values)]
