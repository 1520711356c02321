from covary.likelihoods import *
