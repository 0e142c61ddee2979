"""How a step of a kernel program acts on features, and which rule each operation has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.feature_map import Kind
from zoo.kernels.program.steps import Context, Covariance, Op, Side, Step


class Request(NamedTuple):
    """What a user has asked for."""

    kinds: tuple[Kind, ...]
    n_components: int
    least_base: int = 0
    """Hidden steps are at least as wide as for a last stage of so many landmarks."""

    @property
    def has_ntk(self) -> bool:
        return "ntk" in self.kinds


def only(kind: str, name: str) -> str:
    """The name in a rule's state of a tensor that the other kind's features do without."""
    return f"{kind}_only.{name}"


class Given(NamedTuple):
    """A batch, and the features of a rule's inputs on it."""

    side: Side
    inputs: list[Features]


class Rule(ABC):
    """One step of a program, on features. `features_rule` registers a subclass for its operations.

    A subclass gives `__call__`. One that changes the positions, or stacks groups of its input's
    channels, also gives `survey`. One that learns from data gives `samples` and `fit`.

    Attributes:
        inputs: The rules that feed it.
        positions: Of one sample's result.
        groups: The copies of its input's channels that it stacks.
        width: About the channels of its result, for one kind.
        resolution: For a sampled function, the positions beyond which a finer grid adds nothing
            new, so that the program's widths do not fall further. Otherwise it is 0.
        state: What `fit` has found, which is saved. The rule may keep nothing else of the data.
    """

    def __init__(self, step: Step, inputs: Sequence["Rule"], request: Request) -> None:
        self.step, self.inputs, self.request = step, list(inputs), request
        self.positions, self.groups, self.width, self.resolution = 1, 1, 0, 0
        self.state: dict[str, Tensor] = {}

    @classmethod
    def is_pointwise(cls, step: Step) -> bool:
        """Whether K and T between two positions follow from those between the same two."""
        return False

    @classmethod
    def refusal(cls, step: Step, request: Request) -> str | None:
        """Why this step has no features, if it has none."""
        return None

    def survey(self, side: Side) -> None:
        """Set `positions` and `groups`, for a side of one sample. The inputs have theirs."""
        self.positions = self.inputs[0].positions

    def planned_width(self) -> int:
        """Return its `width`. The inputs have theirs."""
        return self.groups * sum(source.width for source in self.inputs)

    def limit(self, samples: int) -> None:  # noqa: B027
        """Plan for no more than so many samples can fill."""

    @property
    def samples(self) -> int:
        """How many samples `fit` should be given, which is 0 where there is nothing to fit."""
        return 0

    @property
    def work(self) -> float:
        """About the nanoseconds of one core for one sample."""
        return self.positions * self.width

    @property
    def products(self) -> float:
        """The multiplications that one position of its result takes with one landmark."""
        return self.width

    @property
    def fit_work(self) -> float:
        """About the nanoseconds of one core for `fit`."""
        return 0

    @property
    def numbers(self) -> int:
        """In the largest tensor that it makes for one sample."""
        return self.positions * self.width

    @property
    def held(self) -> int:
        """The numbers of one kind that its result holds for one sample."""
        return self.positions * self.width

    @property
    def fit_bytes(self) -> int:
        """The most that `fit` holds beside its inputs, with the state."""
        return 0

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:  # noqa: B027
        """Set `state` from batches of `samples` samples or of all there are. Draw on the CPU."""

    @abstractmethod
    def __call__(self, side: Side, /, *inputs: Features) -> Features:
        """Return the step's features on a batch, from those of its inputs."""

    def variances(self, side: Side, *inputs: Features) -> Tensor:
        """The exact variances of its result, for an operation that reads no pairs of positions."""
        own = (Covariance(*[x.variances[:, None]] * 2) for x in inputs)
        context = Context(side, side, own=True, pairs=False, step=self.step)
        return self.step.op(context, *own).matching().nngp[:, 0]


RuleClass = TypeVar("RuleClass", bound=type[Rule])

RULES: dict[type, type[Rule] | str] = {}
"""For a class of operations and its subclasses: their rule, or why they have none."""


def features_rule(*operations: type) -> Callable[[RuleClass], RuleClass]:
    """Register a `Rule` for classes of operations."""

    def register(rule: RuleClass) -> RuleClass:
        RULES.update(dict.fromkeys(operations, rule))
        return rule

    return register


def without_features(*operations: type, reason: str) -> None:
    """State why classes of operations have no features."""
    RULES.update(dict.fromkeys(operations, reason))


def rule_of(step: Step, request: Request) -> type[Rule]:
    """Return the rule of a step's nearest class that has one, or refuse the step by name."""
    known = (RULES[base] for base in type(step.op).__mro__ if base in RULES)
    rule = next(known, "there is no features rule for it")
    if not isinstance(rule, str) and (reason := rule.refusal(step, request)):
        rule = reason
    if isinstance(rule, str):
        raise refusal(type(step.op), rule)
    return rule


def refusal(operation: type[Op], reason: str) -> NoTwinError:
    """Return the error for a step without features."""
    return NoTwinError(
        f"No features for the step {operation.__name__}: {reason}. The exact twin has no such "
        "limit, and neither has solver='nystrom'."
    )
