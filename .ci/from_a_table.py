"""With [cli,onnx] installed: take a table to a model, a plot and an ONNX file, which predicts as the command does."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports to its maker
import onnxruntime


def covary(arguments):
    subprocess.run([Path(sys.executable).with_name("covary"), *arguments.split()], check=True)


rng = np.random.default_rng(0)
x, new_x = rng.uniform(0, 6, 200), np.linspace(1, 5, 9)
pd.DataFrame({"x": x, "y": np.sin(x) + rng.normal(0, 0.05, 200)}).to_csv("table.csv", index=False)
pd.DataFrame({"x": new_x}).to_excel("new.xlsx", index=False)

covary("fit table.csv --target y -o gp.covary --plot gp.png --export gp.onnx")
covary("predict gp.covary new.xlsx -o predicted.parquet")

predicted = pd.read_parquet("predicted.parquet")
np.testing.assert_allclose(predicted["mean"], np.sin(new_x), atol=0.05)
(mean,) = onnxruntime.InferenceSession("gp.onnx").run(["mean"], {"x": new_x[:, None]})
np.testing.assert_allclose(mean, predicted["mean"], atol=1e-6)
assert Path("gp.png").read_bytes().startswith(b"\x89PNG")
