from covary.compat.utils.nearest_neighbors import *
