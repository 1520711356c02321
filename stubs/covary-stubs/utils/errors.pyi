from covary.compat.utils.errors import *
