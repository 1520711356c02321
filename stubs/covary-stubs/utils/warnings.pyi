from covary.compat.utils.warnings import *
