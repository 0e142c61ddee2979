"""What one recent core computes in a second, by which work is foretold and methods are chosen.

These are fixed and not measured, so that a command makes the same choices on any machine.
"""

FLOAT64_SPEED = 6e10
FLOAT32_SPEED = 2.2e11
"""Operations in large matrix products. With only a few columns, products reach half of them."""
