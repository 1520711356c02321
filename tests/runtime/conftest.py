import numpy as np
import pytest
from support.small_fits import X, Y

import covary
from covary.sklearn import GPRegressor


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with a small table and a model of it, to be read only."""
    folder = tmp_path_factory.mktemp("inputs")
    covary.save(GPRegressor("rbf").fit(X, Y), folder / "m.covary")
    np.savetxt(folder / "t.csv", np.c_[X, Y], delimiter=",", header="x0,x1,x2,y", comments="")
    return folder
