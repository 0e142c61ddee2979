"""`zoo verify`: the theory, measured on the zoo's own layers and kernels.

The checks are named here without importing them, so that `zoo verify --help` answers at once.
"""

CHECKS = {
    "finite": ("pieces", "A piecewise-constant continuous network is a finite network."),
    "bound": ("pieces", "Close weight functions give close tanh networks."),
    "rates": ("pieces", "Pieces approach a smooth weight function at three known rates."),
    "gaussian": ("process", "Wide networks' outputs become Gaussian, with the NNGP's covariance."),
    "coverage": ("process", "The GP posterior's intervals cover draws from its prior."),
    "ntk": ("tangent", "The finite NTK's error falls as one over the root of the width."),
    "drift": ("tangent", "A wide network's NTK stands still in training."),
    "convolution": ("integral", "A continuous convolution converges to its integral."),
    "machines": ("universality", "Each function machine's error falls with its size."),
}
"""The module of each check, which is a function of that name, and its claim."""
