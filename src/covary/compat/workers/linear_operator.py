"""What ``import linear_operator`` finds in a child of a process that has called `covary.install`."""

import sys
from importlib import import_module

import covary

if __name__ == "linear_operator":
    del sys.modules[__name__]
    covary.install()
    import_module(__name__)
