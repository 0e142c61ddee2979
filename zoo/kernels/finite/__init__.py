"""Kernels of finite networks: the empirical NTK, linearisation and Monte Carlo."""
