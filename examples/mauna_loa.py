"""Carbon dioxide at Mauna Loa: fit a GP, forecast, plot, and export a verified ONNX file.

Usage: python examples/mauna_loa.py [output folder]
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import covary
from covary.kernels import PeriodicKernel, RBFKernel, RQKernel, ScaleKernel

LAST_TRAINING_YEAR, HORIZON = 1996, 2015


class CarbonDioxide(covary.models.ExactGP):
    """A smooth trend, a yearly cycle that slowly changes shape, and irregularities of all durations."""

    def __init__(self, years: torch.Tensor, ppm: torch.Tensor) -> None:
        super().__init__(years, ppm, covary.likelihoods.GaussianLikelihood())
        # Say what is known about time scales. covary.fit takes every other starting value from the data.
        trend = RBFKernel().initialize(lengthscale=50)
        season = PeriodicKernel().initialize(period_length=1) * RBFKernel().initialize(lengthscale=100)
        irregularities = RQKernel().initialize(lengthscale=1)
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = ScaleKernel(trend) + ScaleKernel(season) + ScaleKernel(irregularities)

    def forward(self, x: torch.Tensor) -> covary.distributions.MultivariateNormal:
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def monthly_means() -> tuple[torch.Tensor, torch.Tensor]:
    """Keeling and Whorf's record, 1958 to 2001, as statsmodels bundles it."""
    series = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    years = series.index.year + (series.index.month - 0.5) / 12
    return torch.tensor(years.to_numpy()), torch.tensor(series.to_numpy())


def plot(model: CarbonDioxide, years: torch.Tensor, ppm: torch.Tensor, seen: torch.Tensor, path: Path) -> None:
    grid = torch.linspace(years[0], HORIZON, 2000, dtype=torch.float64)
    with torch.no_grad():
        forecast = model.likelihood(model(grid))
        lower, upper = forecast.confidence_region()
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(grid, lower, upper, color="C0", alpha=0.25, linewidth=0, label="two standard deviations")
    axes.plot(grid, forecast.mean, color="C0", linewidth=0.8, label="mean")
    axes.plot(years[seen], ppm[seen], ".", color="0.15", markersize=2, label="training data")
    axes.plot(years[~seen], ppm[~seen], ".", color="C3", markersize=3, label="held out")
    axes.set(title="Carbon dioxide at Mauna Loa", xlabel="year", ylabel="ppm", xlim=(years[0], HORIZON))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=130)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    years, ppm = monthly_means()
    seen = years < LAST_TRAINING_YEAR + 1
    model = CarbonDioxide(years[seen], ppm[seen]).double()
    print(f"Fitting {int(seen.sum())} monthly means up to {LAST_TRAINING_YEAR}.")
    print(covary.fit(model))

    with torch.no_grad():
        forecast = model.likelihood(model(years[~seen]))
    error = covary.metrics.mean_squared_error(forecast, ppm[~seen], squared=False)
    print(f"The forecast of the {int((~seen).sum())} held-out months has an RMSE of {error:.2f} ppm.")
    plot(model, years, ppm, seen, folder / "mauna_loa.png")
    print(f"Wrote {folder / 'mauna_loa.png'}.")

    print(covary.export(model, folder / "mauna_loa.onnx", likelihood=model.likelihood))
    session = onnxruntime.InferenceSession(folder / "mauna_loa.onnx")
    mean, variance = session.run(None, {"x": years[~seen, None].numpy()})
    gap = np.abs(mean - forecast.mean.numpy()).max()
    forecast_text = f"{mean[-1]:.1f} +/- {2 * variance[-1] ** 0.5:.1f} ppm"
    print(f"ONNX Runtime forecasts {forecast_text} for December 2001, when {ppm[-1]:.1f} was measured.")
    print(f"Over the held-out months it agrees with PyTorch to {gap:.1e} ppm.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo"))
