from covary.kernels import *
