"""Fitting a variational GP to minibatches. `trainer` has the schedule, and `stepper` takes one step."""
