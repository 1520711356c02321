"""Textbook formulas on dense tensors. They read a model's hyperparameters and share no code with covary."""

import math
from functools import reduce

import torch


def close(found, expected, tol=1e-8):
    torch.testing.assert_close(found, expected, atol=tol, rtol=tol, check_dtype=False, check_device=False)


def kernel_matrix(kernel, a, b, select=True):
    name = type(kernel).__name__.removesuffix("Kernel")
    if select and kernel.active_dims is not None:
        a, b = a[..., kernel.active_dims], b[..., kernel.active_dims]
    gap = a.unsqueeze(-2) - b.unsqueeze(-3)

    def distance(scale):
        squared = (gap / scale.unsqueeze(-2)).square().sum(-1)
        return torch.where(squared > 0, squared, 1).sqrt() * (squared > 0)

    match name:
        case "Scale":
            return kernel.outputscale[..., None, None] * kernel_matrix(kernel.base_kernel, a, b, select=False)
        case "Additive" | "Product":
            return reduce(
                torch.add if name == "Additive" else torch.mul, [kernel_matrix(k, a, b) for k in kernel.kernels]
            )
        case "RBF":
            return torch.exp(-0.5 * (gap / kernel.lengthscale.unsqueeze(-2)).square().sum(-1))
        case "Matern":
            s = math.sqrt(2 * kernel.nu) * distance(kernel.lengthscale)
            return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[kernel.nu] * torch.exp(-s)
        case "RQ":
            alpha = kernel.alpha[..., None]
            return (1 + distance(kernel.lengthscale) ** 2 / (2 * alpha)) ** -alpha
        case "PiecewisePolynomial":
            r, j = distance(kernel.lengthscale), a.shape[-1] // 2 + kernel.q + 1
            cubic = (j**3 + 9 * j**2 + 23 * j + 15) * r**3 + (6 * j**2 + 36 * j + 45) * r**2 + (15 * j + 45) * r + 15
            polynomials = [1, (j + 1) * r + 1, ((j**2 + 4 * j + 3) * r**2 + (3 * j + 6) * r + 3) / 3, cubic / 15]
            return torch.relu(1 - r) ** (j + kernel.q) * polynomials[kernel.q]
        case "Periodic":
            waves = torch.sin(math.pi * gap / kernel.period_length.unsqueeze(-2)) ** 2
            return torch.exp(-2 * (waves / kernel.lengthscale.unsqueeze(-2)).sum(-1))
        case "Cosine":
            return torch.cos(math.pi * distance(kernel.period_length))
        case "SpectralMixture":
            t, w = gap.unsqueeze(-4), kernel.mixture_weights[..., None, None, None]
            m, s = kernel.mixture_means.unsqueeze(-2), kernel.mixture_scales.unsqueeze(-2)
            return (w * torch.exp(-2 * (math.pi * t * s) ** 2) * torch.cos(2 * math.pi * t * m)).sum(-4).prod(-1)
        case "Linear":
            return (a * kernel.variance) @ b.mT
        case "Polynomial":
            return (a @ b.mT + kernel.offset[..., None]) ** kernel.power
        case "Constant":
            return kernel.constant[..., None] + 0 * gap[..., 0]
        case "Index":
            table = kernel.covar_factor @ kernel.covar_factor.mT + torch.diag_embed(kernel.var)
            rows, columns = (torch.nn.functional.one_hot(x[..., 0].long(), table.shape[-1]).to(table) for x in (a, b))
            return rows @ table @ columns.mT
    raise NotImplementedError(name)


def gram(model, x):
    return kernel_matrix(model.covar_module, x, x) + model.likelihood.noise[..., None] * torch.eye(x.shape[-2])


def log_density(matrix, residual):
    quadratic = (residual * torch.linalg.solve(matrix, residual.unsqueeze(-1)).squeeze(-1)).sum(-1)
    return -0.5 * (quadratic + torch.linalg.slogdet(matrix)[1] + residual.shape[-1] * math.log(2 * math.pi))


def objective(model, x, y):
    return log_density(gram(model, x), y - model.mean_module.constant[..., None]) / y.shape[-1]


def posterior(model, x, y, query):
    level, cross = model.mean_module.constant[..., None], kernel_matrix(model.covar_module, query, x)
    weights = torch.linalg.solve(gram(model, x), cross.mT).mT  # an inverse would lose a small variance's digits
    mean = level + (weights @ (y - level).unsqueeze(-1)).squeeze(-1)
    return mean, kernel_matrix(model.covar_module, query, query) - weights @ cross.mT


def moments(model, x, y, query):
    mean, covariance = posterior(model, x, y, query)
    return mean, covariance.diagonal(dim1=-2, dim2=-1)
