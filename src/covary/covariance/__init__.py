"""A covariance is a small expression: leaves that know their entries, under sums, products and batch operations.

Start with the three protocols: `Covariance` (base.py), `Leaf` (leaf.py) and `Pairable` (pairing.py). The leaves are in
stored.py, pairwise.py, radial.py, calls.py, features.py, grids.py and reduced.py, and the inner nodes in branches.py
and tasks.py. structure.py, low_rank.py and nodal.py recognize structure for the solvers. adjoints.py and tiling.py
differentiate an expression tile by tile.

Internal, but for what `covary.operators` offers and the tensor-like methods of `Covariance`.
"""

from covary.covariance.base import Covariance, Span, as_covariance
from covary.covariance.batch_ops import Expansion, Fold
from covary.covariance.blocks import fits_one_block, map_blocks, map_rows
from covary.covariance.branches import Product, Rearranged, Stack, Sum
from covary.covariance.calls import KernelCall
from covary.covariance.distance import expansion_center, squared_distance
from covary.covariance.indexing import expand_index, index
from covary.covariance.leaf import Leaf, Wrapper
from covary.covariance.memory import require_dense_memory
from covary.covariance.pairing import Anchor, NotPairable, Pairable, anchors_of, pair
from covary.covariance.pairwise import Formula, Pairs, Pairwise, Root, Zero, matching
from covary.covariance.radial import Profile, Radial
from covary.covariance.reduced import Reduced
from covary.covariance.stored import Constant, Dense, Diagonal, LazyJoint, Triangular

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
    "Pairable",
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
    "Wrapper",
    "Zero",
    "anchors_of",
    "as_covariance",
    "expand_index",
    "expansion_center",
    "fits_one_block",
    "index",
    "map_blocks",
    "map_rows",
    "matching",
    "pair",
    "require_dense_memory",
    "squared_distance",
]
