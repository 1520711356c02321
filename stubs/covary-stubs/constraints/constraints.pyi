from covary.constraints import *
