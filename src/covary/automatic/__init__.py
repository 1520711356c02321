"""The choice of a model for a table. `covary.sklearn` wraps it as estimators.

`fitting` is the entry. `columns` encodes the table as numbers, and `inputs` fills in what is missing. A recipe
(`recipes`) then gives each target a weighted mixture of members: GPs (`models`), each with its own `observations`.
`mixtures` conditions them and `predictions` combines them. `fitted` is the result, which `model_file` stores and
`heads` exports.

The recipe for numeric targets is `tables`. It takes the warp from `targets`, wild rows from `screening`, kernels from
`building` and their fits from `candidates`. `members` adds the `noise`.
A table with a time axis (`time_axes`) has the recipe `forecasting`, whose kernels are in `structural`.
"""
