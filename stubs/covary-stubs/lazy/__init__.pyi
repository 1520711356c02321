from covary.compat.lazy import *
