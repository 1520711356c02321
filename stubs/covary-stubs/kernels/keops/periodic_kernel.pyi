from covary.kernels.keops import *
