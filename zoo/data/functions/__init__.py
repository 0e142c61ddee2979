"""Sampled functions: their files, quadrature, statistics and views."""
