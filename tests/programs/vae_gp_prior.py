"""A VAE with a GP prior on its latents, trained under Pyro's JIT, draws handwritten digits at unseen angles."""

import pyro
import torch
from pyro.distributions import Normal
from sklearn.datasets import load_digits

import covary

LATENTS = 6


class LatentGP(covary.models.ExactGP):
    """Each latent coordinate is a smooth function of the angle, and differs from one digit to the next."""

    def __init__(self):
        super().__init__(None, None, covary.likelihoods.GaussianLikelihood())
        self.kernel = covary.kernels.ScaleKernel(covary.kernels.RBFKernel(ard_num_dims=2))
        self.likelihood.noise = 0.05

    def forward(self, x):
        return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


class VAE(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gp = LatentGP()
        self.encoder = torch.nn.Linear(64, 2 * LATENTS)
        self.decoder = torch.nn.Sequential(torch.nn.Linear(LATENTS, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64))

    def model(self, x, images):
        pyro.module("vae", self)
        prior = self.gp.likelihood(self.gp.forward(x))
        z = pyro.sample("z", prior.expand([LATENTS]).to_event(1))  # [latents, images]
        with pyro.plate("images", dim=-1):
            pyro.sample("pixels", Normal(self.decoder(z.T), 0.1).to_event(1), obs=images)

    def guide(self, x, images):
        mean, log_spread = self.encoder(images).T.chunk(2)
        pyro.sample("z", Normal(mean, (log_spread - 3).exp()).to_event(2))

    @torch.no_grad()
    def draw(self, new, x, images):
        self.gp.set_train_data(x, self.encoder(images).T[:LATENTS], strict=False)
        return self.decoder(self.gp.eval()(new).mean.T)


def turned_digits(angles):
    """The first four digits at each angle: ``[n, 2]`` for the digit and the angle, and ``[n, 64]`` pixels."""
    x = torch.cartesian_prod(torch.arange(4.0), angles)
    digits = torch.as_tensor(load_digits().images[:4] / 16).to(x)[x[:, 0].long(), None]
    cos, sin, zero = x[:, 1].cos(), x[:, 1].sin(), 0 * x[:, 1]
    turns = torch.stack([cos, -sin, zero, sin, cos, zero], -1).view(-1, 2, 3)
    grid = torch.nn.functional.affine_grid(turns, digits.shape, align_corners=False)
    return x, torch.nn.functional.grid_sample(digits, grid, align_corners=False).flatten(1)


pyro.set_rng_seed(0)
angles = torch.linspace(-1.5, 1.5, 21)
(x, images), (new, unseen) = turned_digits(angles[::2]), turned_digits(angles[1::2])

with pyro.get_param_store().scope():
    vae = VAE()
    optimiser = pyro.optim.Adam({"lr": 0.02})
    svi = pyro.infer.SVI(vae.model, vae.guide, optimiser, pyro.infer.JitTrace_ELBO(ignore_jit_warnings=True))
    losses = [svi.step(x, images) / len(x) for _ in range(150)]

error, baseline = (vae.draw(new, x, images) - unseen).std(), (images.mean(0) - unseen).std()
print(f"Loss {losses[0]:.0f} to {losses[-1]:.0f}. Error at unseen angles {error:.3f}; the mean's {baseline:.3f}.")
assert error < baseline / 2
