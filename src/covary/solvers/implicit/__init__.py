"""The base of solvers that apply the inverse covariance as an operator, without a differentiable factor."""
