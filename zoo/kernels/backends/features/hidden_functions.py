"""A hidden function between two vectors, taken as one activation.

A dense operator or a basis layer gives the product kernel k(t, t') K. If an activation and a
functional with the quadrature matrix A follow, then K' = sum A(t, t') F(k(t, t') K), over the pairs
of the hidden grid's nodes. That is a kernel between vectors, so a landmark serves all nodes, where
otherwise it would stand at one.
"""

import torch
from torch import Tensor

from zoo.kernels.program import ops
from zoo.kernels.program.duals import Averaged
from zoo.kernels.program.function_ops import Mapped, Synthesis, Trace
from zoo.kernels.program.steps import Side, Step

_MOST_TERMS = 256  # that differ, each of which costs one dual
_MOST_NODES = 2048
_DIGITS = 5  # to which two terms agree; the nodes are held in float32


def without_hidden_functions(program: Step, side: Side) -> Step:
    """Return the same kernel, with an activation in place of each such hidden function."""
    new: dict[Step, Step] = {}
    for step in program.in_order():
        rebuilt = Step(step.op, tuple(new[source] for source in step.inputs), step.positions)
        new[step] = _as_activation(rebuilt, side) or rebuilt
    return new[program]


def _as_activation(step: Step, side: Side) -> Step | None:
    chain = [step]
    while len(chain) < 5 and len(chain[-1].inputs) == 1:
        chain.append(chain[-1].inputs[0])
    match [each.op for each in chain]:
        case [
            Trace(),
            Mapped(is_fixed=True) as analysis,
            ops.Activation(gain=None) as activation,
            Synthesis(is_fixed=True) as synthesis,
            ops.Affine(),
        ] if chain[4].positions == 1 and chain[3].positions <= _MOST_NODES:
            terms = _terms(analysis.matrix(side)[0], synthesis.basis(side)[0])
        case _:
            return None
    if len(terms) > _MOST_TERMS:
        return None
    operations: list[ops.Op] = [ops.Activation(Averaged(activation.dual, terms))]
    if len(terms) == 1:  # the plain activation has a faster loop
        operations = [ops.Scale(terms[0][1]), activation, ops.Scale(terms[0][0])]
    step = chain[4]
    for op in operations:
        step = Step(op, (step,), 1)
    return step


def _terms(analysis: Tensor, basis: Tensor) -> tuple[tuple[float, ...], ...]:
    """Return A(t, t'), k(t, t'), k(t, t) and k(t', t'), with equal terms added up."""
    weights, k = (analysis.T @ analysis).cpu(), (basis @ basis.T).cpu()
    left, right = (weights.abs() > 10**-_DIGITS * weights.max()).nonzero().T
    scales = torch.stack([k[left, right], k[left, left], k[right, right]], 1)
    groups = (scales / k.max()).round(decimals=_DIGITS).unique(dim=0, return_inverse=True)[1]
    each = torch.cat([weights[left, right, None], scales], 1)
    sums = each.new_zeros(int(groups.max()) + 1, 4).index_add_(0, groups, each)
    sums[:, 1:] /= groups.bincount()[:, None]
    return tuple(map(tuple, sums.tolist()))
