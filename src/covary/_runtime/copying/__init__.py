"""Deep copies of live models, together with the closures, globals and classes that their code refers to."""
