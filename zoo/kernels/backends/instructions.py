"""What the compiled loops run: stages of instructions, with an average pooling between each two."""

from dataclasses import dataclass, field

NONE, RELU, LEAKY, ABSOLUTE, SIGN, ERF, GELU, SINE = range(8)

ALIGNED = 64 * 2.0**-52  # in float64, a cosine this near to 1 has no angle

OVERFLOW = "The kernel overflows float32. Pass float64 inputs, or lower w_std or their scale."
UNDERFLOW = "The kernel underflows float32. Pass float64 inputs, or raise w_std."


@dataclass
class Instruction:
    """activation(affine(the window's mean of `source`) + other_weight `other`).

    Value 0 of a stage is its input, and value i + 1 the result of its instruction i.
    """

    source: int
    shape: tuple[int, ...]
    """Rows and columns of the result."""
    size: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    gains: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)
    """w_var, b_var, w_rate and b_rate."""
    other: int | None = None
    other_weight: float = 0.0
    activation: int = NONE
    slope: float = 0.0


@dataclass
class Stage:
    shape: tuple[int, ...]
    """Rows and columns of its input."""
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.instructions[-1].shape if self.instructions else self.shape
