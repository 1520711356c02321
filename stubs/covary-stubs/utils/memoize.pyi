from covary.compat.utils.memoize import *
