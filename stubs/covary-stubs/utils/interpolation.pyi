from covary.compat.utils.interpolation import *
