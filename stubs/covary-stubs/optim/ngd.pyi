from covary.optim import *
