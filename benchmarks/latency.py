"""Latency and throughput of a trained model's mean and variance, in every form it can take, beside its peers.

The kernel is RBF, because skl2onnx 1.20 fails to convert Matérn-5/2. All must first agree with GPyTorch to 1e-8.
``latency.py SECONDS`` sets how long each of the six races lasts, beyond its three rounds.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpytorch
import numpy as np
import onnxruntime
import skl2onnx
import torch
from common import machine, matern_model, problem, race, table
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import covary

Predict = Callable[[Any], Any]

TRAINING_SIZES, TEST_SIZES = (100, 500, 2000), (1, 1000)
ON_ARRAYS = ("ONNX Runtime", "scikit-learn", "skl2onnx")
GIVING_DEVIATIONS = ("scikit-learn", "skl2onnx")


def eager(model: torch.nn.Module) -> Predict:
    def predict(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        prediction = model(x)
        return prediction.mean, prediction.variance

    return predict


def in_onnx_runtime(model: Path | bytes) -> Predict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads otherwise keep spinning after a call, on the cores that the next contestant needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})


def in_scikit_learn(model: Any, x: np.ndarray, y: np.ndarray) -> GaussianProcessRegressor:
    scaled = model.covar_module
    kernel = ConstantKernel(scaled.outputscale.item()) * RBF(scaled.base_kernel.lengthscale[0].numpy())
    return GaussianProcessRegressor(kernel, alpha=model.likelihood.noise.item(), optimizer=None).fit(x, y)


def contestants(n: int, folder: Path) -> dict[str, Predict]:
    x, y = problem(n)
    ours, theirs = (matern_model(gp, x, y, nu=np.inf).eval() for gp in (covary, gpytorch))
    regressor = in_scikit_learn(ours, x.numpy(), y.numpy())
    # The CDist operator spares skl2onnx a loop over the points, and is its quickest form.
    converted = skl2onnx.to_onnx(regressor, x[:1].numpy(), options={"return_std": True, "optim": "cdist"})
    return {
        "GPyTorch": eager(theirs),
        "eager": eager(ours),
        "frozen": covary.freeze(ours),
        "TorchScript": torch.jit.load(covary.export(ours, folder / f"{n}.pt").path),
        "ONNX Runtime": in_onnx_runtime(covary.export(ours, folder / f"{n}.onnx").path),
        "scikit-learn": lambda x: regressor.predict(x, return_std=True),
        "skl2onnx": in_onnx_runtime(converted.SerializeToString()),
    }


def timed(predictors: dict[str, Predict], m: int, seconds: float) -> dict[str, float]:
    query, _ = problem(m, seed=1)
    expected = np.stack(predictors["GPyTorch"](query))
    calls = {}
    for name, predict in predictors.items():
        x = query.numpy() if name in ON_ARRAYS else query
        for _ in range(3):  # TorchScript compiles during its first calls
            mean, spread = (np.asarray(output).ravel() for output in predict(x))
        variance = spread**2 if name in GIVING_DEVIATIONS else spread
        np.testing.assert_allclose([mean, variance], expected, atol=1e-8, rtol=0, err_msg=name)
        calls[name] = lambda predict=predict, x=x: predict(x)
    return race(calls, seconds)


def main(seconds: float = 10) -> None:
    times = {}
    cached, exact = gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(10**6)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), cached, exact:
        for n in TRAINING_SIZES:
            predictors = contestants(n, Path(folder))
            times |= {(n, m): timed(predictors, m, seconds) for m in TEST_SIZES}

    def show(title: str, m: int, cell: Callable[[float], str]) -> None:
        def row(name: str) -> list[object]:
            races = [times[n, m] for n in TRAINING_SIZES]
            return [name, *(f"{cell(ms[name])} ({ms['GPyTorch'] / ms[name]:.1f}x)" for ms in races)]

        table(title, ["training points", *(f"{n:,}" for n in TRAINING_SIZES)], [row(name) for name in predictors])

    print(f"{machine()}, onnxruntime {onnxruntime.__version__}; in brackets, the speed relative to GPyTorch")
    show("One test point, in ms", 1, lambda ms: f"{ms:.3f}")
    show("1,000 test points at once, in points a second", 1000, lambda ms: f"{1e6 / ms:,.0f}")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
