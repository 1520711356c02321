"""The classifier's kernel, and the prior of its hyperparameters. The latent functions are in units of log odds."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from covary import kernels
from covary.automatic.building import KernelBuilder
from covary.automatic.models import CategoriesKernel
from covary.automatic.recipes import Task
from covary.kernels import Kernel
from covary.training.objectives.coordinates import Coordinates


class Pooled(NamedTuple):
    """A hierarchical prior: ``log x_i = log median + shared * z + own * z_i``, for standard normal z and z_i."""

    median: float
    shared: float
    own: float = 0.0


class ClassKernel:
    """A kernel whose hyperparameters are a linear function of standard normal ones.

    By default it is ``Matérn-5/2 * categories + linear + effects of the categories + constant``. The lengthscales are
    pooled, and so are the slopes: their prior shrinks each toward a common value.

    Attributes:
        kernel: It is changed in place.
        first_steps: ``[k]``, a safe change in each of the standard normal parameters.
    """

    def __init__(self, task: Task) -> None:
        self._priors: dict[int, Pooled] = {}
        if task.kernel is None:
            self.kernel = self._default(task)
        else:
            build = KernelBuilder(task.columns, task.data)
            self.kernel = build.plain(task.kernel)
        self.kernel.to(task.data.x.device)
        self._space = Coordinates(self.kernel)
        blocks, steps = [np.zeros((0, 0))], [np.zeros(0)]
        for name, axis in zip(self._space.sizes, self._space.axes, strict=True):
            _, shared, own = self._priors.get(id(axis.parameter), Pooled(1.0, 3.0, 1.0))
            size, is_delicate = axis.parameter.numel(), not axis.logarithmic or "period" in name or "mixture_" in name
            scales = np.array([shared, *[own] * size * (size > 1)])
            blocks.append(np.hstack([np.ones((size, 1)), np.eye(size)])[:, : len(scales)] * scales)
            steps.append((0.01 if is_delicate else 0.4) / scales)
        self._mixing, self.first_steps = block_diag(*blocks), np.concatenate(steps)

    def _pooled(self, kernel: Kernel, name: str, prior: Pooled) -> Kernel:
        self._priors[id(kernel.double().get_parameter(f"raw_{name}"))] = prior
        return kernel.initialize(**{name: prior.median})

    def _default(self, task: Task) -> Kernel:
        categories = [i for i, column in enumerate(task.columns) if column.kind == "category"]
        numbers = [i for i in range(len(task.columns)) if i not in categories]
        factors, terms = [], []

        def over_categories(prior: Pooled) -> Kernel:
            return self._pooled(CategoriesKernel(len(categories), active_dims=categories), "lengthscale", prior)

        if numbers:
            width, columns = len(numbers), numbers if categories else None
            smooth = kernels.MaternKernel(2.5, ard_num_dims=width, active_dims=columns)
            factors.append(self._pooled(smooth, "lengthscale", Pooled(1.5 * math.sqrt(width), 0.8, 0.8)))
            if task.method != "state-space":
                linear = kernels.LinearKernel(ard_num_dims=width, active_dims=columns)
                terms.append(self._pooled(linear, "variance", Pooled(2 / width, 2.0, 1.2)))
        if categories:
            count = len(categories)
            factors.append(over_categories(Pooled(4.0 * count, 1.0, 1.0)))
            effects = kernels.ScaleKernel(over_categories(Pooled(4.0 * count, 0.1, 1.2)))  # long: nearly additive
            terms.append(self._pooled(effects, "outputscale", Pooled(4.0, 2.0)))
        else:
            terms.append(self._pooled(kernels.ConstantKernel(), "constant", Pooled(2.0, 1.5)))
        main = kernels.ScaleKernel(factors[0] if len(factors) == 1 else kernels.ProductKernel(*factors))
        return kernels.AdditiveKernel(self._pooled(main, "outputscale", Pooled(2.0, 2.0)), *terms)

    def _vector(self, point: np.ndarray) -> np.ndarray:
        return np.clip(self._space.start + self._mixing @ point, *self._space.bounds)

    def assign(self, point: np.ndarray) -> None:
        """Set the kernel to these standard normal parameters ``[k]``."""
        self._space.assign(self._vector(point))

    def gradient(
        self, log_evidence: Tensor, point: np.ndarray, others: list[Tensor]
    ) -> tuple[np.ndarray, list[Tensor]]:
        """The gradient ``[k]`` of the log posterior at the assigned point, and the evidence's in some other tensors."""
        priors = (prior.log_prob(read(module)).sum() for _, module, prior, read, _ in self.kernel.named_priors())
        found = torch.autograd.grad(
            sum(priors, log_evidence), [*others, *self._space.parameters], materialize_grads=True
        )
        by_others, by_raw = list(found[: len(others)]), [each.flatten().cpu() for each in found[len(others) :]]
        by_vector = self._space.gradient(torch.cat(by_raw), self._vector(point)) if by_raw else np.zeros(0)
        return by_vector @ self._mixing - point, by_others
