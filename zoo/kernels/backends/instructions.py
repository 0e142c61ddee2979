"""What the compiled loops run: stages of instructions, with an average pooling between each two."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

# The pointwise steps. Each has numbers for every pixel of an image, which follow from its variance.
NONE, RELU, LEAKY, ABSOLUTE, SIGN, GAUSSIAN, ERF, TANH, GELU, SINE = range(10)
# Three are no activations. NORM divides by the pixels' standard deviations, and SAMPLE_NORM by the
# images'. CENTRE takes K for a product m[p] m'[q], and takes its image's mean off each factor.
NORM, SAMPLE_NORM, CENTRE = range(10, 13)

ALIGNED = 64 * 2.0**-52  # in float64, a cosine this near to 1 has no angle

OVERFLOW = "The kernel overflows float32. Pass float64 inputs, or lower w_std or their scale."
UNDERFLOW = "The kernel underflows float32. Pass float64 inputs, or raise w_std."

_SMALLEST_DEVIATION = 1e-15  # its square, and a millionth of that, are still normal float32
_TANH_COST = 20  # in ReLUs


@dataclass
class Instruction:
    """activation(affine(the window's mean of `source`) + other_weight `other`).

    Value 0 of a stage is its input, and value i + 1 the result of its instruction i.
    """

    source: int
    shape: tuple[int, ...]
    """Rows and columns of the result."""
    scale: tuple[int, ...] = (1, 1)
    """The product of the stage's strides so far, with this one's."""
    size: tuple[int, ...] = (1, 1)
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    gains: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)
    """w_var, b_var, w_rate and b_rate."""
    other: int | None = None
    other_weight: float = 0.0
    activation: int = NONE
    slope: float = 0.0
    """A leaky ReLU's, or the normalised Gaussian's gamma."""
    eps: float = 0.0
    coupling: float = 1.0
    """At 0 the activation takes its two inputs for independent, and gives their means' product."""
    gain_rate: float = 0.0
    """Of the term that a trained gain before the activation adds to T."""
    by_entry: bool = False
    """Each pixel has parameters of its own, so the three rates hold at matching pixels only."""

    @property
    def cost(self) -> int:
        """For a pair of pixels, in ReLU layers."""
        return _TANH_COST if self.activation == TANH else 1

    @property
    def smallest_record(self) -> float:
        """Float32 underflows unless a pixel's first number reaches this, if it is not 0."""
        if not NONE < self.activation < NORM:
            return 0.0
        return _SMALLEST_DEVIATION ** (1 if self.activation < ERF else 2)


@dataclass
class Stage:
    shape: tuple[int, ...]
    """Rows and columns of its input."""
    instructions: list[Instruction] = field(default_factory=list)

    def value(self, index: int) -> Instruction:
        """The instruction that gives a value. The input has one that does nothing."""
        return self.instructions[index - 1] if index else Instruction(0, self.shape)

    @property
    def output(self) -> Instruction:
        return self.value(len(self.instructions))


class Convolutions(NamedTuple):
    """Stages on images of one shape.

    Attributes:
        channels: Of the images, or 0 where it starts from a covariance that other steps give.
        stages: With an average pooling between each two.
        pairs: The last stage holds all pairs of pixels, and not only the matching ones.
        summed: The result is the mean of those, and not the covariance itself.
    """

    channels: int
    stages: list[Stage]
    pairs: bool
    summed: bool

    @property
    def is_quadratic(self) -> bool:
        """Whether the first stage holds all pairs of pixels."""
        return self.pairs or len(self.stages) > 1

    @property
    def entries(self) -> int:
        """Of the result, for a pair of images."""
        return 1 if self.summed else math.prod(self.stages[-1].output.shape) ** (1 + self.pairs)
