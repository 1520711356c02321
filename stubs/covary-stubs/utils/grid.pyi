from covary.compat.utils.grid import *
