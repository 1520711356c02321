from covary.compat.functions import *
