from covary.compat.beta_features import *
