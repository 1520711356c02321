from covary.mlls import *
