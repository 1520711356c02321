from covary.compat.prior_utils import *
