"""A model as a function of one vector of hyperparameters.

`coordinates` defines the vector and `flat` the protocol. `general` calls the model, and `direct` does without it.
"""
