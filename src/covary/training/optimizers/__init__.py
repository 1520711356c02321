"""Climbing a `FlatObjective`: by `newton` if it gives its information, and by `lbfgs` if not. `landscape` chooses."""
