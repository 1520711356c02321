"""Fitting one model in several processes. `job` has their exchanges, and `shards` divides an exact GP."""
