"""Import paths and numbers stay as they were recorded."""

import json
from importlib import import_module

import pytest
import torch
from support import families, recorded_numbers

import covary

PATHS = [line.split() for line in recorded_numbers.RECORD.with_name("import_paths.txt").read_text().splitlines()]
NUMBERS = json.loads(recorded_numbers.RECORD.read_text())


def test_each_recorded_module_imports_with_its_names():
    missing = [f"{path}.{name}" for path, *names in PATHS for name in names if not hasattr(import_module(path), name)]
    assert not missing
    assert all(import_module(path) for path, *_ in PATHS)


@pytest.mark.parametrize("name", families.EVERY)
def test_a_family_computes_the_recorded_numbers(name):
    found = recorded_numbers.numbers(*recorded_numbers.built(name))
    torch.testing.assert_close(found, NUMBERS[name], rtol=1e-7, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", families.EVERY)
def test_an_exported_file_gives_the_recorded_numbers(name, tmp_path):
    model, inputs, *rest = recorded_numbers.built(name)
    recorded_numbers.numbers(model, inputs, *rest)  # a first step starts q(u) and lays grids
    query = recorded_numbers.query(inputs)
    covary.export(model, tmp_path / "model.pt", example=tuple(query))
    found = torch.stack(torch.jit.load(tmp_path / "model.pt")(*query)).flatten()[:24].tolist()
    torch.testing.assert_close(found, NUMBERS[name]["frozen"], rtol=1e-7, atol=1e-9)
