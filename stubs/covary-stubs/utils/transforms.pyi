from covary.compat.utils.transforms import *
