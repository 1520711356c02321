from covary.compat.utils.sum_interaction_terms import *
