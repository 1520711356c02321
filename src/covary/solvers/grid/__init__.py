"""Exact solvers for kernels on a grid, or interpolated from one."""
