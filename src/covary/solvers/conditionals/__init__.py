"""Conditionals, and helpers for them, that several solvers share."""
