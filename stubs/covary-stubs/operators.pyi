from covary.compat.operators import *
