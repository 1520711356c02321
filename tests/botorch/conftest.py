import pytest


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """BoTorch would spend over a minute compiling its hypervolume kernel."""
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True)
