"""A program that prints whose kernel each kind of child process gets. It never mentions covary."""

import multiprocessing
import subprocess
import sys

import joblib

ASK = "__import__('gpytorch.utils.errors').utils.errors.NotPSDError.__module__"

if __name__ == "__main__":
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(eval, (ASK,)))
    print(*joblib.Parallel(2, backend="loky")([joblib.delayed(eval)(ASK)]))
    print(subprocess.check_output([sys.executable, "-c", f"import linear_operator; print({ASK})"], text=True))
