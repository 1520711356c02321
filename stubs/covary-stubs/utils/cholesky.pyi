from covary.compat.utils.cholesky import *
