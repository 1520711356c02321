"""The choice of a model for a table. `covary.sklearn` wraps it as estimators.

`columns` encodes the table as numbers. `selection` compares the kernels that `building` proposes, under the solver
that `methods` picks, and returns a `models.TableGP`. `heads` maps its predictions to target units or probabilities.
`model_file` stores the result.
"""
