"""Kernels of finite networks: the empirical NTK, its operator and linearisation."""
