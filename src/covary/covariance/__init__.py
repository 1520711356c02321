"""A covariance is a small expression: leaves that know their entries, under sums, products and batch operations.

Internal, but for what `covary.operators` offers and the tensor-like methods of `Covariance`.
"""

from covary.covariance.base import Covariance, Span, as_covariance
from covary.covariance.blocks import fits_one_block, map_blocks, map_rows
from covary.covariance.branches import Expansion, Fold, Product, Rearranged, Stack, Sum
from covary.covariance.calls import KernelCall
from covary.covariance.distance import expansion_center, squared_distance
from covary.covariance.indexing import expand_index, index
from covary.covariance.leaves import Anchor, Constant, Dense, Diagonal, LazyJoint, Leaf, NotPairable, Triangular
from covary.covariance.memory import require_dense_memory
from covary.covariance.pairwise import Formula, Pairs, Pairwise, Root, Zero, matching
from covary.covariance.radial import Profile, Radial
from covary.covariance.reduced import Reduced

__all__ = [
    "Anchor",
    "Constant",
    "Covariance",
    "Dense",
    "Diagonal",
    "Expansion",
    "Fold",
    "Formula",
    "KernelCall",
    "LazyJoint",
    "Leaf",
    "NotPairable",
    "Pairs",
    "Pairwise",
    "Product",
    "Profile",
    "Radial",
    "Rearranged",
    "Reduced",
    "Root",
    "Span",
    "Stack",
    "Sum",
    "Triangular",
    "Zero",
    "as_covariance",
    "expand_index",
    "expansion_center",
    "fits_one_block",
    "index",
    "map_blocks",
    "map_rows",
    "matching",
    "require_dense_memory",
    "squared_distance",
]
