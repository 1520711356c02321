from covary.distributions import *
