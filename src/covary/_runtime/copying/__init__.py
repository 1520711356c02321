"""Deep copies of live models, together with the closures, globals and classes that their code refers to.

`Copier` copies objects, and `Rebuilder` also classes and functions. Freezing uses them to isolate a model from its
original, and conversion to replace GPyTorch's classes.
"""
