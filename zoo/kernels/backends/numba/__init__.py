"""The compiled back end for the CPU, in Numba."""
