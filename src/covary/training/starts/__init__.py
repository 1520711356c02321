"""Where a fit starts.

`initializer` writes one guess to the model, and `proposals` varies it. `race` climbs from the best of those, and
`screening` holds that race on the model or on a `pilot`.
"""
