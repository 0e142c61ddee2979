"""Kernel programs: their steps, operations, duals and priors, and the plain way to run them."""
