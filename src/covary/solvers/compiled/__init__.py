"""The compiled loops that evaluate built-in kernels, and the dense log density, on the CPU.

`description` turns a lazy covariance into plain data, with each kernel's own formula traced by `formulas`. `loops` and
`pairs` compile that, and `tiles` factorizes and differentiates the matrix. `evidence` is the entry for NumPy arrays,
and `density` the one for autograd. Numba is imported with `_runtime.jit`, which nothing imports before a step needs it.
"""
