"""Small `LaplaceGP`s, and Laplace's approximation in dense NumPy with derivatives written out by hand."""

import numpy as np
import torch
from scipy import linalg, optimize, special, stats

from covary import kernels, likelihoods, means
from covary.distributions import MultivariateNormal
from covary.models import LaplaceGP


class Model(LaplaceGP):
    def __init__(self, x, y, likelihood, solver=None, batch_shape=()):
        super().__init__(x, y, likelihood, solver)
        self.mean_module = means.ConstantMean(batch_shape=batch_shape)
        self.covar_module = kernels.ScaleKernel(kernels.MaternKernel(1.5), batch_shape=batch_shape)

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class Logistic(likelihoods._OneDimensionalLikelihood):
    def forward(self, function_samples):
        return torch.distributions.Bernoulli(logits=function_samples)


LIKELIHOODS = {
    "probit": likelihoods.BernoulliLikelihood,
    "logistic": Logistic,
    "poisson": likelihoods.PoissonLikelihood,
    "negative binomial": likelihoods.NegativeBinomialLikelihood,
    "student": likelihoods.StudentTLikelihood,
    "softmax": lambda: likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False),
}


def data(name, count=25, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 5, count)
    f = 2 * np.sin(1.5 * x)
    if name == "softmax":
        y = (np.stack([f, -f, 2 * np.cos(1.5 * x)]) + random.gumbel(size=(3, count))).argmax(0)
    elif name == "student":
        y = f + 0.3 * random.normal(size=count) + 8 * (np.arange(count) % 12 == 5)
    elif name in ("probit", "logistic"):
        y = 1.0 * (f + random.normal(size=count) > 0)
    else:
        y = 1.0 * random.poisson(np.logaddexp(0, 1 + 2 * f))
    return torch.tensor(x).unsqueeze(-1), torch.tensor(y)


def build(name, count=25, solver=None):
    """A float64 model, away from its default hyperparameters."""
    batch = (3,) if name == "softmax" else ()
    model = Model(*data(name, count), LIKELIHOODS[name](), solver, batch).double()
    model.mean_module.constant = torch.tensor([0.2, 0.0, -0.3] if batch else 0.2).double()
    model.covar_module.outputscale = torch.tensor([2.0, 3.0, 4.0] if batch else 3.0).double()
    model.covar_module.base_kernel.lengthscale = 0.9
    if name == "student":
        model.likelihood.initialize(noise=0.1, deg_free=4.0)
    return model


def _terms(name, y, f, likelihood):
    """The log likelihood, its gradient, minus its Hessian, and the W of the approximation."""
    if name == "softmax":
        p = special.softmax(f.reshape(3, -1), 0)
        hits, stacked = np.arange(3)[:, None] == y, np.vstack([np.diag(row) for row in p])
        hessian = np.diag(p.ravel()) - stacked @ stacked.T
        return np.log(p[hits]).sum(), (hits - p).ravel(), hessian, hessian
    if name == "student":
        df, noise, error = likelihood.deg_free.item(), likelihood.noise.item(), y - f
        spread = df * noise + error**2
        hessian, fisher = np.diag((df + 1) * (df * noise - error**2) / spread**2), (df + 1) / (df + 3) / noise
        return stats.t.logpdf(y, df, f, noise**0.5).sum(), (df + 1) * error / spread, hessian, fisher * np.eye(len(y))
    rate, slope, sign = np.logaddexp(0, f), special.expit(f), 2 * y - 1
    if name == "probit":
        ratio = stats.norm.pdf(f) / stats.norm.cdf(sign * f)
        value, first, second = stats.norm.logcdf(sign * f), sign * ratio, -ratio * (ratio + sign * f)
    elif name == "logistic":
        value, first, second = y * f - rate, y - slope, -slope * (1 - slope)
    else:
        if name == "poisson":
            value, by_rate, twice = stats.poisson.logpmf(y, rate), y / rate - 1, -y / rate**2
        else:
            p = likelihood.probs.item()
            odds = (1 - p) / p
            value = stats.nbinom.logpmf(y, rate * odds, 1 - p)
            by_rate = odds * (special.digamma(y + rate * odds) - special.digamma(rate * odds) + np.log(1 - p))
            twice = odds**2 * (special.polygamma(1, y + rate * odds) - special.polygamma(1, rate * odds))
        first, second = by_rate * slope, twice * slope**2 + by_rate * slope * (1 - slope)
    return value.sum(), first, np.diag(-second), np.diag(-second)


def dense_laplace(name, model, test):
    """The log evidence, and the flat mean and variance at ``test [m, 1]``. The variance takes W's diagonal."""
    x, y, test = model.train_inputs[0].numpy(), model.train_targets.numpy(), test.numpy()
    scales, levels = (t.detach().numpy().ravel() for t in (model.covar_module.outputscale, model.mean_module.constant))

    def kernel(a, b):
        r = 3**0.5 * np.abs(a - b.T) / model.covar_module.base_kernel.lengthscale.item()
        return linalg.block_diag(*[scale * (1 + r) * np.exp(-r) for scale in scales])

    prior, cross, mean = kernel(x, x), kernel(test, x), np.repeat(levels, len(x))
    root, one = np.linalg.cholesky(prior), np.eye(len(prior))

    def terms(u):
        return _terms(name, y, mean + root @ u, model.likelihood)

    def slope(u):
        return u - root.T @ terms(u)[1]

    u = optimize.minimize(lambda u: u @ u / 2 - terms(u)[0], 0 * mean, jac=slope, method="L-BFGS-B").x
    for _ in range(5):
        u = u - np.linalg.solve(one + root.T @ terms(u)[2] @ root, slope(u))
    value, gradient, _, weights = terms(u)
    evidence = value - u @ u / 2 - np.linalg.slogdet(one + prior @ weights)[1] / 2
    explained = cross @ np.linalg.solve(prior + np.diag(1 / np.diag(weights)), cross.T)
    return evidence, np.repeat(levels, len(test)) + cross @ gradient, np.diag(kernel(test, test) - explained)
