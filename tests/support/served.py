"""Every family as something to freeze, and every way to serve it."""

import pickle
from functools import partial

import onnxruntime
import torch

import covary
from covary import kernels, solvers
from support import builders, families


def _solved_by(solver, width):
    x = torch.rand(30, width)
    model = builders.Exact(x, torch.randn(30), kernels.ScaleKernel(kernels.MaternKernel(1.5)))
    model.solver = solver()
    return model, None, None, None


def _listed():
    return covary.models.IndependentModelList(*(builders.Exact(*builders.data(n)) for n in (9, 11))), None, None, None


def _sampled():
    model = builders.Exact(*builders.data(9))
    model.covar_module.register_prior("scale", covary.priors.GammaPrior(2.0, 1.0), "outputscale")
    model.pyro_load_from_samples({"covar_module.scale": 0.5 + torch.rand(3)})
    return model, None, None, None


FAMILIES = families.EVERY | {
    "state_space": partial(_solved_by, solvers.StateSpace, 1),
    "vecchia": partial(_solved_by, partial(solvers.Vecchia, 3, 4), 2),
    "iterative": partial(_solved_by, partial(solvers.ConjugateGradients, prediction_tolerance=1e-12), 2),
    "large_ski": partial(families.exact, families.on_a_grid, 1200, families.ski),
    "list": _listed,
    "sampled": _sampled,
}


def built(name):
    """The model in eval mode, its likelihood, and inputs that it has not seen."""
    torch.manual_seed(0)
    model, x, _, likelihood = FAMILIES[name]()
    if x is None:
        held = model.train_inputs[0] if name == "list" else model.train_inputs
        inputs = [own[..., :5, :].clone() for own in held]
        inputs[0][..., 0] = 0.9 * inputs[0][..., 0] + 0.013
        likelihood = model.likelihood
    else:
        with torch.no_grad():
            model(x)  # which starts q(u)
        inputs = [0.9 * x[:5] + 0.013]
    return model.eval(), likelihood.eval(), inputs


def load(path):
    if path.suffix != ".onnx":
        return torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)

    def run(*inputs):
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        found = tuple(map(torch.from_numpy, session.run(None, feed)))
        return found if len(found) > 1 else found[0]

    return run


def served(route, model, folder, **options):
    """``route`` is "freeze", "pickle" or a file's ending."""
    if route.startswith("."):
        return load(covary.export(model, folder / f"gp{route}", **options).path)
    predictor = covary.freeze(model, **options)
    return pickle.loads(pickle.dumps(predictor)) if route == "pickle" else predictor
