from covary.compat.kernels.kernel import *
