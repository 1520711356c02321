"""What each family of models computes from a seed.

After correcting a result, rewrite the record with `PYTHONPATH=tests python -m support.recorded_numbers`.
"""

import json
import warnings
from pathlib import Path

import torch

import covary
from support import families

RECORD = Path(__file__).parents[1] / "stored" / "numbers.json"


def built(name):
    torch.manual_seed(0)
    model, x, y, likelihood = families.EVERY[name]()
    inputs = model.train_inputs if x is None else (x,)
    return model, inputs, model.train_targets if x is None else y, likelihood or model.likelihood


def query(inputs):
    return [x[..., :3, :] for x in inputs]


def numbers(model, inputs, y, likelihood):
    torch.manual_seed(1)
    if isinstance(model, covary.models.ExactGP):
        value = covary.ExactMarginalLogLikelihood(likelihood, model)(model(*inputs), y, *inputs).sum()
    else:
        objective = covary.mlls.VariationalELBO(likelihood, model, 50)
        if isinstance(model, covary.models.deep_gps.DeepGP):
            objective = covary.mlls.DeepApproximateMLL(objective)
        value = objective(model(*inputs), y).sum()
    gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        prediction = model.eval()(*query(inputs))
        frozen = covary.freeze(model, example=tuple(query(inputs)))(*query(inputs))
    found = {"objective": value, "gradient": torch.stack([gradient.norm() for gradient in gradients])}
    found |= {"mean": prediction.mean, "variance": prediction.variance, "frozen": torch.stack(frozen)}
    return {key: tensor.detach().flatten()[:24].tolist() for key, tensor in found.items()}


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    lines = [f"{json.dumps(name)}: {json.dumps(numbers(*built(name)))}" for name in families.EVERY]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
