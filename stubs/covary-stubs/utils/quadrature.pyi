from covary.compat.utils.quadrature import *
