from covary.compat.strategies import *
