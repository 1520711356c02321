"""Run the exported GP with ONNX Runtime and NumPy alone, and compare with the Python model."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import onnxruntime

assert importlib.util.find_spec("torch") is None, "Run this in an environment without torch."

folder = Path(sys.argv[1])
x, expected_mean, expected_variance = np.loadtxt(folder / "expected.txt", unpack=True)

for name, dtype, tolerance in ("gp32.onnx", np.float32, 1e-4), ("gp64.onnx", np.float64, 1e-10):
    session = onnxruntime.InferenceSession(folder / name, providers=["CPUExecutionProvider"])
    mean, variance = session.run(["mean", "variance"], {"x": x[:, None].astype(dtype)})

    error = np.abs([mean - expected_mean, variance - expected_variance]).max()
    print(f"onnxruntime {onnxruntime.__version__}, {name}: the largest error at {len(x)} points is {error:.1e}")
    if not error < tolerance:
        sys.exit(f"That is more than {tolerance}.")
