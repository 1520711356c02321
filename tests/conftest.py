import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def float32(seeded_float64):
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def small_blocks(monkeypatch):
    """Send small problems down the paths that large ones take."""
    monkeypatch.setattr("covary.solvers.tiles._CPU_TILE_ENTRIES", 1)
    monkeypatch.setattr("covary.linalg.triangular._PANEL", 24)
    monkeypatch.setattr("covary.covariance.blocks._BLOCK_ENTRIES", 1)
    monkeypatch.setattr("covary.covariance.blocks._MIN_ROWS", 4)
    monkeypatch.setattr("covary.covariance.calls._DIAGONAL_BLOCK", 4)
    monkeypatch.setattr("covary._posterior.posterior._JOINED_BLOCK", 4)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def device(request):
    return request.param
