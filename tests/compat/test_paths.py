"""GPyTorch's module paths behave as modules with files do, for Python and for type checkers."""

import importlib
import importlib.util
import pickle
import pkgutil
import subprocess
import sys

import pytest

import covary
import stubs
from covary.compat.paths import ADDED_NAMES, MOVED, VIEWS


def run(script):
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_each_path_is_found_imported_and_star_imported():
    for path in (*MOVED, *VIEWS, *ADDED_NAMES):
        assert importlib.util.find_spec(path) is not None
        module, scope = importlib.import_module(path), {}
        exec(f"from {path} import *", scope)
        assert all(scope[name] is getattr(module, name) for name in getattr(module, "__all__", ()))
        assert importlib.util.find_spec(path) is not None


@pytest.mark.parametrize("path", ["covary.nothing", "covary.kernels.nothing", "covary.means.nothing"])
def test_a_path_that_is_not_in_the_table_is_not_found(path):
    parent, _, name = path.rpartition(".")
    assert importlib.util.find_spec(path) is None
    assert not hasattr(importlib.import_module(parent), name)


def test_a_path_works_as_the_first_that_a_program_uses():
    run("""
import sys
from covary.compat.kernels.keops import RBFKernel
import covary.means.zero_mean
from covary.utils.sum_interaction_terms import sum_interaction_terms
assert covary.utils.sum_interaction_terms is sum_interaction_terms
assert covary.means.zero_mean.ZeroMean is covary.means.ZeroMean
assert "covary.kernels.rq_kernel" not in sys.modules and "rq_kernel" in dir(covary.kernels)
assert covary.kernels.rq_kernel.RQKernel is covary.kernels.RQKernel
assert covary.kernels.keops.rbf_kernel.RBFKernel is RBFKernel
from covary.settings import fast_pred_var
""")


def test_a_pickle_may_name_a_class_by_either_path():
    assert pickle.loads(b"ccovary.kernels.rbf_kernel\nRBFKernel\n.") is covary.kernels.RBFKernel
    for kind in covary.kernels.keops.RBFKernel, covary.utils.NNUtil, covary.settings.fast_pred_var:
        assert pickle.loads(pickle.dumps(kind)) is kind


def test_a_module_that_gains_paths_keeps_its_own_loader():
    assert b"RBFKernel" in pkgutil.get_data("covary.kernels", "__init__.py")
    assert type(covary.means.__loader__) is type(covary.errors.__loader__)


def test_every_setting_without_effect_is_served():
    home = importlib.import_module("covary.compat.settings")
    defined = {name for name, value in vars(home).items() if getattr(value, "__module__", None) == home.__name__}
    bases = {"_feature_flag", "_value_context", "_dtype_value_context"}  # GPyTorch's names for the core's classes
    assert defined - {"_Group"} | bases == set(ADDED_NAMES["covary.settings"])


def test_the_stubs_follow_the_table():
    found = {path.relative_to(stubs.FOLDER).as_posix(): path.read_text() for path in stubs.FOLDER.rglob("*.*")}
    assert found == stubs.files(), "Run `python tests/stubs.py`."


def test_freezing_a_covary_model_loads_neither_conversion_nor_training():
    run("""
import sys, torch, covary
class Model(covary.models.ExactGP):
    def forward(self, x):
        return covary.distributions.MultivariateNormal(x[..., 0] * 0, self.kernel(x))
model = Model(torch.rand(5, 1), torch.rand(5), covary.likelihoods.GaussianLikelihood())
model.kernel = covary.kernels.RBFKernel()
covary.freeze(model)
assert not {"covary.compat.conversion", "covary.training"} & set(sys.modules)
""")
