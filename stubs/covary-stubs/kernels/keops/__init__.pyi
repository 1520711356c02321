from covary.compat.kernels.keops import *
