"""One rule, or one family of rules, a file. Importing a file registers its rules."""

from zoo.kernels.rules import (  # noqa: F401
    activations,
    attention,
    continuous_hidden,
    contractions,
    convolution,
    dropout,
    embedding,
    functions,
    graphs,
    images,
    linear,
    linear_maps,
    norms,
    points,
    pooling,
    rearranging,
    recurrent,
    sums,
)
