"""Solvers for several tasks observed at the same points."""
