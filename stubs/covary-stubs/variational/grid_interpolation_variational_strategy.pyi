from covary.variational import *
