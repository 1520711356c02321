from covary.compat.utils import *
