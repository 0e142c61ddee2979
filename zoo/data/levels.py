"""What the values of pixels, colours and intensities tell of a range that no header states."""

import numpy as np

SIXTEEN_BITS = 2**16 - 1
_FOURTEEN_BITS = 2**14 - 1


def reach(values: np.ndarray) -> float:
    """The largest value but for strays, such as hot pixels: the top thousandth, and one more."""
    rank = max(values.size - 2 - values.size // 1000, 0)
    return float(np.partition(values, rank, axis=None)[rank])


def needs_sixteen_bits(values: np.ndarray) -> bool:
    """Whether the values rule out the 8, 10, 12 and 14 bits that sensors store in 16."""
    return reach(values) > _FOURTEEN_BITS and values.max() <= SIXTEEN_BITS
