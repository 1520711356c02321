"""Kernels and helpers that only code written for GPyTorch needs."""
