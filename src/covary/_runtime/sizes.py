"""Every block size, and every size at which covary changes from one algorithm to another.

Read one as ``sizes.NAME`` where it is used, and never copy it at import: the tests shrink these to send small problems
down the paths that large ones take. "Entries" are a tensor's elements, whatever its dtype.

A size of a block is the CPU's. `block_entries` and `block_side` turn it into that of any device.
"""

import math

import torch

from covary._runtime.memory import available_bytes

_ON_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")

# --- Devices ---

# A CPU's block should stay in its cache. A GPU's has this many times the entries, to hide the cost of each launch.
GPU_BLOCK_FACTOR = 64
# What work on a block holds for each of its entries: sixteen temporaries in float64.
BLOCK_BYTES_PER_ENTRY = 128


def block_entries(entries: int, device: torch.device, needed: float = math.inf) -> int:
    """The entries of a block on the device, given those on the CPU: no fewer, and no more than free memory allows.

    ``needed`` is the size of the whole work. If one block of the CPU's holds that, free memory is not looked up.
    """
    if device.type == "cpu" or needed <= entries:
        return entries
    factor = min(GPU_BLOCK_FACTOR, available_bytes(device) / (BLOCK_BYTES_PER_ENTRY * max(entries, 1)))
    # A power of two, so that the blocks, and with them the rounding, seldom change with the free memory.
    return entries << max(int(factor).bit_length() - 1, 0)


def block_side(side: int, device: torch.device) -> int:
    """The width of a panel on the device, given that on the CPU. It is a part of a matrix that is already stored."""
    return side if device.type == "cpu" else side * math.isqrt(GPU_BLOCK_FACTOR)


# --- Memory ---

# The allocator reuses smaller buffers by itself, so they are not pooled.
POOL_MIN_BYTES = 2**17
# The most that the buffer pool keeps between steps.
POOL_MAX_BYTES = 2**27
# Smaller tensors are concatenated and checked for NaN together. A larger one is summed first, to spare the copy.
FINITE_CHECK_ENTRIES = 4096

# --- Triangular matrices ---

# The narrowest and widest panel of a triangular inverse. Narrow ones skip more zeros, and wide ones multiply faster.
CPU_PANEL_RANGE = (40, 160)
# Up to this order, LAPACK inverts faster than the panels do. MKL stays ahead for longer on its maker's processors.
LAPACK_MAX_SIZE = 1500 if _ON_INTEL and torch.backends.mkl.is_available() else 400
# The rows in a panel of a triangular product, which skips the zeros beyond each panel.
PRODUCT_PANEL = 96

# --- Evaluating covariances ---

# A tile of a kernel matrix, with its temporaries, should stay in the CPU's cache.
CPU_TILE_ENTRIES = 2**18
# Bounds the memory of a block of rows, so that it does not grow with the number of rows.
ROW_BLOCK_ENTRIES = 2**19
# Fewer rows would starve the matrix products.
MIN_BLOCK_ROWS = 512
# A kernel may ignore diag=True and build the whole matrix, and is then asked about this many points at a time.
DIAGONAL_BLOCK_POINTS = 512
# Bounds the memory of a block of features interpolated from a grid.
GRID_BLOCK_ENTRIES = 2**19
# Bounds the memory of a vector with an entry for each node of a grid.
GRID_MAX_NODES = 2**26
# Up to this many nodes on an axis, a block of entries is quickest as a product of dense matrices.
GRID_DENSE_NODES = 128
# From this order on, a Toeplitz product is quicker by FFT.
TOEPLITZ_FFT_SIZE = 512
# Each tile over a fine grid evaluates the factors again, which pays only for a matrix with more entries than this.
GRID_TILED_ENTRIES = 2**22
# A product of sums over grids is expanded into at most this many terms, since their number multiplies.
GRID_MAX_TERMS = 256

# --- Dense solver ---

# The side of a tile in the compiled loops. Narrow ones give the threads more tasks, and wide ones multiply faster.
COMPILED_TILE_RANGE = (48, 256)
# The rows of values and derivatives that the loops compute together should stay in a core's cache.
COMPILED_WORK_ENTRIES = 2**14
# With fewer entries in all, waking other threads costs more than it saves.
COMPILED_PARALLEL_ENTRIES = 2**15
# Up to this many entries in a member of a batch, each thread has a matrix of its own.
COMPILED_MEMBER_ENTRIES = 2**20
# With more features, torch's distances by one matrix product are quicker. Float32 and input gradients each halve it.
COMPILED_MAX_FEATURES = 72
# The loops' time for this many further features of pairs is what torch's calls take, whatever the size.
COMPILED_HEAD_START = 2**20
# The operations after which a thread comes back to Python, where an interrupt can stop it.
COMPILED_UNINTERRUPTED_OPERATIONS = 2**30
# Bounds the tiles that the forward pass keeps so that the backward pass need not evaluate them again.
KEPT_TILE_ENTRIES = 2**23
# 1 GB in float64. A structured covariance with more entries is too large to be solved as a dense one.
MAX_DENSE_ENTRIES = 2**27
# The fewest rows in a panel of a stored inverse factor. Fewer would starve the matrix products.
MIN_WHITENER_PANEL = 256
# From this many multiplications, variances are quicker by NumPy's BLAS, with a share of the rows for each thread.
OPENBLAS_MIN_PRODUCTS = 2**29
# A cross-covariance up to this size is evaluated once, for the mean and the variance together.
KEPT_CROSS_ENTRIES = 2**22

# --- Iterative and grid solvers ---

# Bounds the tiles that are cached between matrix-vector products.
KEPT_PRODUCT_TILES = 9
# Bounds the memory of the right-hand sides that are solved for together.
SOLVE_BLOCK_ENTRIES = 2**21
# Up to this many points, a dense factor is quicker than a density for each test point.
DENSE_GRADIENT_POINTS = 2048
# Below this size, a lazy matrix solves by a dense factor, whatever its structure.
DENSE_ALGEBRA_SIZE = 256
# The most in a preconditioner, or in a frozen variance of the default rank.
CG_FACTOR_ENTRIES = 2**25
# A rough objective comes from this many points, which Cholesky factorizes quickly.
CG_SUBSET_POINTS = 2000
# Of the largest matrix over a grid's nodes, of which about five are held.
NODES_MAX_ENTRIES = 2**26
# Bounds the memory of the points that are accumulated onto the nodes together.
NODES_BLOCK_ENTRIES = 2**21
# Up to this many nodes on an axis, a full eigendecomposition is cheap.
NODES_EIGEN_SIZE = 160
# The operations that the dense solver gets done while the solver over nodes sets up.
NODES_SETUP_COST = 300**3
# The most nodes that one point may interpolate from: the work for each point grows with their square.
NODES_MAX_WIDTH = 1024

# --- State-space solver ---

# Loading Numba takes a second or two, and its first compilation several more. From here on, so do the first few dense
# steps. Whether it is loaded already plays no part, or a result's last digits would depend on what ran before.
STATE_SPACE_MIN_POINTS = 3000
# The recursions run on the CPU, so a GPU's dense solver stays ahead for longer.
STATE_SPACE_MIN_POINTS_ON_GPU = 10_000
# Bounds the transition matrices that a sweep holds at once.
STATE_SPACE_CHUNK_ENTRIES = 2**16
# From this many points, compiling the recursions for one size of state pays.
UNROLL_MIN_POINTS = 50_000
# With a larger state, such a compilation does not pay.
UNROLL_MAX_STATES = 6
# Bounds the state covariances of the test points that are predicted together.
STATE_SPACE_QUERY_ENTRIES = 2**18

# --- Nearest neighbors ---

# A block of neighborhood covariances should stay in the CPU's cache.
VECCHIA_CPU_ENTRIES = 2**18
# Up to this many points in a block, the compiled passes, which hold eight factors at once, beat LAPACK's batches.
VECCHIA_COMPILED_POINTS = 512
# The threads take a compiled pass in this many tasks, of at least so many blocks.
VECCHIA_TASKS = 64
VECCHIA_TASK_BLOCKS = 256
# A task that sums a gradient for each point holds 16 n bytes, so there are at most this many of those.
VECCHIA_POINTWISE_TASKS = 16
# The neighbors that a compiled prediction gathers at once.
VECCHIA_KRIGING_POINTS = 2**18
# A fit converges on each of these numbers of terms in turn, so that few steps need all the data.
VECCHIA_MINIBATCHES = (1000, 4000, 16_000, 64_000)
# The columns that an exportable elimination takes between two updates of the rest.
VECCHIA_PANEL = 16
# Beyond, a k-d tree visits most points anyway, and more slowly than a matrix product does.
KD_TREE_MAX_DIMENSIONS = 16
# The most points in a leaf of a k-d tree, and the queries in a thread's task.
KD_TREE_LEAF_POINTS = 64
KD_TREE_TASK_QUERIES = 512
# Bounds the distances that a `NeighborIndex` holds at once.
NEIGHBOR_INDEX_ENTRIES = 2**22
# Bounds the distances that `nearest_neighbors` holds at once.
NEAREST_BLOCK_ENTRIES = 2**18
# Large, since a minibatch in several blocks would be evaluated twice.
VNNGP_TRAINING_ENTRIES = 2**25
# Bounds the neighborhood covariances of the test points that are predicted together.
VNNGP_PREDICTION_ENTRIES = 2**20

# --- Several processes ---

# The most rows that every process gets, as a sample to start from. If they are all the rows, the model keeps them.
SHARED_SAMPLE_ROWS = 20_000
# Of a shard, the rows on which its posterior's route is tried.
SHARD_PROBED_ROWS = 256

# --- Predictions and exports ---

# Up to this many points, a seed gives the samples that it gives in GPyTorch.
DENSE_SAMPLING_POINTS = 1024
# Where `forward` must see training and test points together, this many test points bound the joint matrix.
JOINED_BLOCK_POINTS = 1024
# The training rows on which `forward` is run again to check a cached posterior, and how many are evenly spaced.
PROBE_ROWS = 16
PROBE_SPACED_ROWS = 4
# That check adds a row for each category, up to this many, and looks for them in this many columns.
PROBE_CATEGORIES = 256
PROBE_COLUMNS = 64
# A longer global list or dict takes more time to compare than that check does.
WATCHED_CONTAINER_ENTRIES = 256
# Up to this many observations, Python's overhead is much of a prediction at a few points, which is then one fused node.
FUSED_MAX_OBSERVATIONS = 1024
# That node forms the joint covariance of each set of points, so they must be few.
FUSED_MAX_POINTS = 64
# It does so even if only the mean is read. This bounds the multiplications that may be wasted, and so its memory too.
FUSED_MAX_PRODUCTS = 2**25
# Up to here, Python's overhead dominates a frozen prediction, and replaying a trace pays.
REPLAY_MAX_POINTS = 64
# Protocol buffers hold 2 GiB, and the graph needs some of it. Larger tensors go in a file beside the model.
ONNX_INLINE_BYTES = 2**31 - 2**24
# The largest tensor of a file's block of points should stay in the CPU's cache.
EXPORT_BLOCK_ENTRIES = 2**17
# Fewer points would starve the matrix products, so a block has this many, unless that tensor then has more entries.
EXPORT_MIN_BLOCK_POINTS = 128
EXPORT_MAX_BLOCK_ENTRIES = 2**21
# In a graph of fixed shape, the most entries that are rearranged through a stored table of their positions.
FIXED_INDEX_ENTRIES = 2**18
# There, the most members of a batch whose matrix products are written one by one.
FIXED_MAX_MEMBERS = 256
# C source takes three times the bytes of its numbers, and generating or compiling it over thirty times.
C_MAX_STORED_BYTES = 2**27
# Half of the stack that a thread has on Linux.
C_MAX_STACK_BYTES = 2**22
# Up to this many terms, tripling a product to keep it exact under TF32 costs little beside the kernel's profile.
ONNX_SPLIT_PRODUCT_TERMS = 64
# A longer trace takes more time to fold than replaying it could save.
REPLAY_MAX_OPERATIONS = 5000
# Bounds the cross-covariance that confirms that a column of the training data can be left out of a file.
TRIM_CHECK_ENTRIES = 2**22

# --- Bayesian optimization ---

# An acquisition function asks about fewer points than this, and reads their covariance.
BOTORCH_EAGER_ROWS = 64
# Bounds the memory of the candidate inputs that SAAS screens together, with a kernel matrix for each.
SCREENING_BLOCK_INPUTS = 16

# --- The search for hyperparameters ---

# With more, the eigendecomposition in a Newton step costs more than the evaluations that it saves.
NEWTON_MAX_PARAMETERS = 256
# Tracing a model takes a backward pass for each parameter, and stores each nonzero derivative.
DIRECT_MAX_PARAMETERS = 2048
DIRECT_MAX_TERMS = 2**24
# The compiled search takes a batch's members one by one. A larger batch is quicker as a whole.
DIRECT_MAX_MEMBERS = 64
# From this many lengthscales, a gradient by matrix products beats the loops, while its dense temporaries stay small.
WIDE_MIN_FEATURES = 48
WIDE_MAX_POINTS = 640
# Without a solver's information, standard errors cost an evaluation for each parameter.
DIFFERENCED_MAX_PARAMETERS = 32

# --- Estimators and tables ---

# With more rows, an estimator takes the state-space solver where the kernel allows.
AUTO_STATE_SPACE_ROWS = 500
# With more rows, an exact fit is too slow, and an estimator approximates.
AUTO_DENSE_ROWS = 10_000
# With more columns, neighbors say too little, and an estimator takes inducing points.
AUTO_VECCHIA_COLUMNS = 32
# Two classes take a dense factor up to this many rows. Their sites need several, and more classes each need their own.
AUTO_DENSE_LABELS = 5000
# The most rows from which two classes' hyperparameters are learned, and the most classes.
AUTO_LEARNED_LABELS, AUTO_LEARNED_CLASSES = 1500, 10
# Classes times rows times inducing points squared. The points give way first, down to the least, and then the rows.
AUTO_CLASS_WORK, AUTO_MIN_CLASS_INDUCING = 30_000_000_000, 300
# The most rows for a first rough fit, which only has to give a start.
AUTO_FIRST_FIT_ROWS = 250
# The most rows from which an estimator learns the target's warp, which takes an eigendecomposition.
AUTO_WARP_ROWS = 700
# The most rows whose residuals give the form of the noise.
AUTO_NOISE_ROWS = 3000
# With more rows an estimator keeps one GP: an average would gain little, and each member stores a matrix.
AUTO_AVERAGED_ROWS = 1200
# The most rows on which kernels are compared, since each candidate costs a fit.
AUTO_COMPARED_ROWS = {"dense": 1500, "state-space": 10_000}
# The most rows from which each method learns its final hyperparameters, which bounds the time of a fit.
AUTO_LAST_FIT_ROWS = {"dense": 3000, "state-space": 100_000, "vecchia": 100_000, "variational": 10_000}
# The most rows of a series on which it is compared with a table, its seasons are chosen, and it is fitted at last.
AUTO_SERIES_CONTEST_ROWS, AUTO_SERIES_COMPARED_ROWS, AUTO_SERIES_LAST_FIT_ROWS = 500, 600, 1500
# With more rows, a series takes the state-space solver however large its state, and one scale of its target.
AUTO_SERIES_DENSE_ROWS = 2000
# The most that the smoother of a series may store. Beyond it, older rows are thinned.
AUTO_SERIES_BYTES = 3 * 10**9
# A series whose posterior is larger gets no second member.
AUTO_SERIES_MEMBER_BYTES = 2**28
# Bounds the memory of an estimator's prediction.
ESTIMATOR_BLOCK_ROWS = 4096
# The rows whose quantiles or moments are found at once, each with a number for every level, member and node.
PREDICTION_BLOCK_ROWS = 96
# The most rows that are clustered to place the inducing points of noise that varies.
NOISE_CLUSTERED_ROWS = 5000
