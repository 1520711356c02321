"""Mean and variance from a trained model, beside GPyTorch with its exact caches."""

import gpytorch
import torch
from common import machine, matern_model, problem, race, table

import covary


def row(n: int, m: int) -> list[object]:
    (x, y), (query, _) = problem(n), problem(m, seed=1)
    ours, theirs = (matern_model(gp, x, y).eval() for gp in (covary, gpytorch))
    frozen = covary.freeze(ours)

    def moments(model: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
        prediction = model(query)
        return prediction.mean, prediction.variance

    with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(10**6):
        torch.testing.assert_close(frozen(query), moments(theirs), atol=1e-8, rtol=0)
        quick, eager, peer = race(
            {"frozen": lambda: frozen(query), "eager": lambda: moments(ours), "peer": lambda: moments(theirs)}
        ).values()
    return [f"{n} x {m}", f"{peer:.2f}", f"{quick:.2f}", f"{peer / quick:.1f}", f"{eager:.2f}", f"{peer / eager:.1f}"]


if __name__ == "__main__":
    header = ["training x test points", "GPyTorch", "frozen", "ratio", "eager", "ratio"]
    table(f"Prediction in ms ({machine()})", header, [row(500, 1), row(2000, 1000)])
