"""The compiled back ends. Numba or Triton is imported only when a program takes it."""
