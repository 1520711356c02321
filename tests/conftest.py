import gc
import zlib
from collections import defaultdict
from contextlib import ExitStack

import gpytorch
import pytest
import torch
from hypothesis import HealthCheck, settings
from support import second_device  # noqa: F401  (it must be registered before the first backward pass)
from support.sizes import changed_sizes, without_compiled_loops

collect_ignore = ["support", "stubs.py", "surface.py"]  # or they would be imported again, in search of doctests

settings.register_profile(
    "quick", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Importing BoTorch changes some of GPyTorch's defaults for good.
_PEER_SETTINGS = [
    getattr(gpytorch.settings, name) for name in ("cholesky_max_tries", "max_cholesky_size", "max_eager_kernel_size")
]
_PEER_DEFAULTS = [setting.value() for setting in _PEER_SETTINGS]


def pytest_make_parametrize_id(val, argname):
    # Every worker must collect the same names, and the bytes of an archive hold the time at which it was made.
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Divide each test's cases among `make test`, `make test-slow` and `make test-all`."""
    tests = defaultdict(list)
    # A hash orders the cases, since a stride could follow one parameter.
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        if hasattr(item, "callspec"):
            tests[item.function].append(item)
    for cases in tests.values():
        swept = [case for case in cases if case.get_closest_marker("sweep") and not is_slow(case)]
        for case in swept[-(-len(swept) // 3) :]:
            case.add_marker(pytest.mark.slow)
        for case in recombinations([case for case in cases if not is_skipped(case)]):
            case.add_marker(pytest.mark.exhaustive)


def is_slow(case):
    return case.get_closest_marker("slow") is not None


def is_skipped(case):
    return any(mark.args[0] for mark in case.iter_markers("skipif"))


def arguments(case):
    return {(name, x if isinstance(x, str | int | float) else id(x)) for name, x in case.callspec.params.items()}


def recombinations(cases):
    """The slow cases left over once every value of every parameter has a case, by a greedy set cover."""
    left = {case: arguments(case) for case in cases if is_slow(case)}
    covered = set().union(*(arguments(case) for case in cases if not is_slow(case)))
    while left:
        best = max(left, key=lambda case: len(left[case] - covered))
        if left[best] <= covered:
            break
        covered |= left.pop(best)
    return list(left)


@pytest.fixture(autouse=True, scope="module")
def fresh_start():
    for setting, default in zip(_PEER_SETTINGS, _PEER_DEFAULTS, strict=True):
        setting._set_value(default)
    # The exporters leave millions of objects behind, which every later collection would go through.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def float32(seeded_float64):
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def default_dtype(request, seeded_float64):
    torch.set_default_dtype(request.param)
    return request.param


@pytest.fixture
def set_sizes():
    """`set_sizes(NAME=value, ...)` changes entries of `covary._runtime.sizes` for the rest of the test."""
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(changed_sizes(**values))


@pytest.fixture
def small_blocks(set_sizes):
    """Send small problems down the paths that large ones take."""
    set_sizes(
        CPU_TILE_ENTRIES=1,
        CPU_PANEL_RANGE=(24, 24),
        LAPACK_MAX_SIZE=24,
        ROW_BLOCK_ENTRIES=1,
        MIN_BLOCK_ROWS=4,
        DIAGONAL_BLOCK_POINTS=4,
        JOINED_BLOCK_POINTS=4,
    )
    with without_compiled_loops():  # whose own tiles are tested in solvers/test_compiled.py
        yield


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def device(request):
    return request.param
