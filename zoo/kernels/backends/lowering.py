"""Rewrites the steps that have no instruction of their own in terms of those that have one."""

from dataclasses import replace

from zoo.kernels.program import duals, ops
from zoo.kernels.program.steps import Op, Step

_QUARTER = ops.Affine(1 / 4)


def lowered(op: Op, inputs: tuple[Step, ...], positions: int) -> Step:
    """Build a step that has the result of `op`, on inputs that are lowered themselves."""

    def then(source: Step, *following: Op) -> Step:
        for each in following:
            source = lowered(each, (source,), positions)
        return source

    match op:
        case ops.Activation(dual=duals.sigmoid):  # (1 + tanh(u / 2)) / 2
            return then(inputs[0], _QUARTER, replace(op, dual=duals.tanh), ops.Affine(1 / 4, 1 / 4))
        case ops.Activation(dual=duals.MeanProduct(dual=duals.sigmoid)):
            return then(inputs[0], ops.Affine(0, 1 / 4))
        case ops.Sum(weights=(1, -1, *_)) if _is_centred_sigmoid(inputs):
            # In float32, a small signal would not survive adding the constant and taking it off.
            return then(inputs[0].inputs[0], _QUARTER)
        case ops.Activation(dual=duals.ShiftedOdd(dual=odd, constant=constant), gain=None):
            shares, weights = zip(*duals.SIGN_AS_GAUSSIANS, strict=True)
            biases = (ops.Affine(1, share * constant**2) for share in shares)
            terms = (then(inputs[0], bias, ops.Activation(odd)) for bias in biases)
            return Step(ops.Sum(weights), tuple(terms), positions)
    return Step(op, inputs, positions)


def _is_centred_sigmoid(terms: tuple[Step, ...]) -> bool:
    """A norm takes the means off. A third term, their spread over an image, is zero here."""
    return terms[0].op == ops.Affine(1 / 4, 1 / 4) and terms[1].op == ops.Affine(0, 1 / 4)
