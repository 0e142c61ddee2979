"""Tells from a model's sizes which of its hidden layers does not widen with the others."""

from collections.abc import Callable, Iterable
from itertools import chain

from torch import fx

from zoo.errors import NoTwinError
from zoo.kernels.program.registry import NARROW
from zoo.kernels.program.signal import Signal, flat
from zoo.kernels.tracing.recording import Recording

_RATIO = 8  # by which the layers beside a bottleneck are wider, at least


def require_wide(recording: Recording, values: dict[fx.Node, object], output: Signal) -> None:
    """Refuse a bottleneck among the hidden values: those that a later layer of weights reads."""

    def signals(*nodes: fx.Node) -> list[Signal]:
        return [x for x in flat([values.get(node) for node in nodes]) if isinstance(x, Signal)]

    def mixes(node: fx.Node) -> bool:
        """Whether it is a layer of weights, or a product with a matrix."""
        y, given = values.get(node), signals(*node.all_input_nodes)
        is_new = isinstance(y, Signal) and y.layout and given and not any(map(y.depends_on, given))
        return recording.has_weights(node) or bool(is_new)

    def refusal(node: fx.Node, width: int, beside: int) -> NoTwinError:
        return NoTwinError(
            f"No twin for {recording.name(node)}: with {width} channels beside a layer of "
            f"{beside}, it is a bottleneck that does not widen. If it does, pass assume_wide=True."
        )

    widths: dict[fx.Node, list[int]] = {}
    read: dict[fx.Node, int] = {}
    for node in filter(signals, reversed(values)):
        is_read = any(map(mixes, node.users))
        if is_read or any(user in widths for user in node.users):
            widths[node] = [signal.width for signal in signals(node) if signal.width]
        if is_read and widths[node]:
            read[node] = min(widths[node])
    widest = max(chain(*widths.values()), default=0)
    for node in reversed(widths):
        # A residual stream that ends as the output has as many channels as that, at any width.
        is_stream = isinstance(x := values[node], Signal) and x.depends_on(output)
        width = min(widths[node], default=NARROW)
        if width < NARROW and (_RATIO * width <= widest or (is_stream and not output.is_final)):
            raise refusal(node, width, widest)
    # Of any size, it is one between two far wider layers.
    before = _widest(read, values, lambda node: node.all_input_nodes)
    after = _widest(read, reversed(values), lambda node: node.users)
    for node in reversed(read):
        if _RATIO * read[node] <= (beside := min(before[node], after[node])):
            narrow = node
            while same := [n for n in narrow.all_input_nodes if widths.get(n) == widths[node]]:
                narrow = same[0]  # back to the layer that made it so
            raise refusal(narrow, read[node], beside)


def _widest(
    widths: dict[fx.Node, int],
    order: Iterable[fx.Node],
    neighbours: Callable[[fx.Node], Iterable[fx.Node]],
) -> dict[fx.Node, int]:
    """For each node, the largest width among all that its neighbours lead to."""
    found: dict[fx.Node, int] = {}
    for node in order:
        beyond = (max(found.get(n, 0), widths.get(n, 0)) for n in neighbours(node))
        found[node] = max(beyond, default=0)
    return found
