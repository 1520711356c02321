from covary.priors import *
