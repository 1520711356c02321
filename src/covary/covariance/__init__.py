"""A covariance is a small expression: leaves that know their entries, under sums, products and batch operations.

Internal, but for what `covary.operators` offers and the tensor-like methods of `Covariance`.
"""

from covary.covariance.base import Covariance, Span, as_covariance
from covary.covariance.blocks import fits_one_block, map_blocks, map_rows
from covary.covariance.branches import Expansion, Fold, Product, Rearranged, Stack, Sum
from covary.covariance.calls import KernelCall
from covary.covariance.distance import expansion_centre, squared_distance
from covary.covariance.indexing import index, spelled_out
from covary.covariance.leaves import Anchor, Constant, Dense, Diagonal, Leaf, NotPairable, OnRequest, Triangular
from covary.covariance.pairwise import Formula, Pairs, Pairwise, Root, Zero, matching
from covary.covariance.radial import Profile, Radial
from covary.covariance.reduced import Reduced
from covary.covariance.room import require_room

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
    "Leaf",
    "NotPairable",
    "OnRequest",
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
    "expansion_centre",
    "fits_one_block",
    "index",
    "map_blocks",
    "map_rows",
    "matching",
    "require_room",
    "spelled_out",
    "squared_distance",
]
