"""The choice of a model for a table: columns, kernel, solver and output transform. `covary.sklearn` wraps it."""
