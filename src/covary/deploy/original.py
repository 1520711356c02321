"""The reference that a frozen copy or a file is compared with: the user's own model, called whole in eval mode.

Nothing here is frozen, trimmed or traced, and the moments are reduced by code of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from covary.deploy import calling
from covary.deploy.gradients import past_no_grad
from covary.deploy.isolating import CopiedTensors, Isolator
from covary.deploy.members import Head, Outputs
from covary.deploy.observations import nodes_of, with_moments, with_nodes
from covary.deploy.pinning import pin_defaults
from covary.deploy.pipeline import anchor_again, apply_to_the_rest
from covary.deploy.quantiles import quantiles_of
from covary.errors import ExportError
from covary.likelihoods import Likelihood
from covary.posterior import PosteriorCache
from covary.posterior.pairing import FORWARD_ERRORS


class Original:
    """The model's outputs by its own call, in a predictor's order.

    To run in another precision, and to draw the same samples as a predictor, it calls a copy. `require_same_copy`
    compares such a copy with the very object.
    """

    def __init__(
        self,
        model: Any,
        likelihood: Any,
        head: Head,
        outputs: Outputs,
        examples: Sequence[Tensor],
        dtype: Any,
        device: Any,
    ) -> None:
        isolator = Isolator()
        model, likelihood, head = isolator([model, likelihood, head])
        self.model, self.likelihood, self.head, self.outputs = model, with_nodes(likelihood), head, outputs
        pin_defaults(self.model, self.likelihood, examples)
        parts = torch.nn.ModuleList([model, likelihood, self.likelihood, head]).eval()
        parts.to(device=device).to(dtype=dtype)
        apply_to_the_rest(
            parts,
            CopiedTensors(isolator),
            lambda t: t.to(device=device).to(dtype=dtype if t.is_floating_point() else None),
        )
        anchor_again(parts)  # sample paths, for one, are frozen already
        for part in parts.modules():
            if isinstance(part, Likelihood):
                part._covary_frozen = True

    def __call__(self, *points: Tensor) -> Sequence[Tensor]:
        with calling.predicting(points[0].device):
            if self.outputs.gradients:
                moments = past_no_grad(self._moments) if self.outputs.past_no_grad else self._moments
                return self.head.with_gradients(moments, points, 1 + self.outputs.variance)
            return self._moments(points)[0]

    def _moments(self, points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        return self.head.around(self._joined_moments, points, self.outputs)

    def _joined_moments(self, points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        output, given = calling.called(self.model, self.likelihood, points)
        latents, observations = calling.flattened(output), calling.flattened(given)
        models, likelihoods = (calling.listed_parts(root, len(latents)) for root in (self.model, self.likelihood))
        each = [self._reduced(*row) for row in zip(models, likelihoods, latents, observations, strict=True)]
        tasks = [len(latent.event_shape) > 1 for latent in latents]
        listed = isinstance(output, list | tuple)
        if listed:
            columns = [[m if has else m[..., None] for m in own] for own, has in zip(each, tasks, strict=True)]
            found = [torch.cat(moments, -1) for moments in zip(*columns, strict=True)]
        else:
            found = each[0]
        if self.outputs.covariance:
            blocks = torch.stack([given.as_interleaved().covariance_matrix for given in observations], -1)
            found.append(torch.diag_embed(blocks).transpose(-2, -3).flatten(-2).flatten(-3, -2))
        if levels := self.head.needs(self.outputs).quantiles:
            rows = zip(models, latents, observations, strict=True)
            own = [quantiles_of(given, calling.mixed_in(model, latent), levels) for model, latent, given in rows]
            parts = [q if has or not listed else q.unsqueeze(-2) for q, has in zip(own, tasks, strict=True)]
            found.append(torch.cat(parts, -2))
        return found, listed or tasks[0]

    def _reduced(self, model: Any, likelihood: Any, latent: Any, given: Any) -> list[Tensor]:
        """The moments over the likelihood's nodes and the mixture's components, by the law of total variance."""
        given, averages = with_moments(given), []
        moments = [given.mean, given.variance] if self.head.needs(self.outputs).variance else [given.mean]
        if (nodes := nodes_of(likelihood)) is not None and nodes.are_unaveraged(given.mean, latent):
            averages.append((0, lambda values: nodes.average(values, latent)))
        if (mixture := calling.mixed_in(model, latent)) is not None:
            averages.append((mixture.axis(latent), mixture.average))
        for axis, average in averages:
            means, *variances = (moment.movedim(axis, 0) for moment in moments)
            mean = average(means)
            moments = [mean, *(average(variance) + average((means - mean) ** 2) for variance in variances)]
        return moments


def require_same_copy(model: Any, likelihood: Any, points: Sequence[Tensor]) -> bool:
    """Refuse a model that predicts differently once copied, as one does that looks its state up by identity.

    Tells whether the model took the points at all.
    """

    def moments(model: Any, likelihood: Any) -> list[Tensor]:
        with calling.predicting(points[0].device):
            for root in (model, likelihood):
                if root is not None and any(module.training for module in root.modules()):
                    root.eval()
            found = map(
                with_moments, calling.flattened(calling.called(model, likelihood, [x.clone() for x in points])[1])
            )
            return [moment for given in found for moment in calling.moments_of(given)]

    copy = Isolator()((model, likelihood))
    with _restored([model, likelihood]):
        try:
            expected = moments(model, likelihood)
        except FORWARD_ERRORS:
            return False
    for got, want in zip(moments(*copy), expected, strict=True):
        allowed = torch.finfo(want.dtype).eps ** 0.5 * want.abs().max().item()
        if got.shape != want.shape or not torch.allclose(got, want, rtol=0, atol=allowed, equal_nan=True):
            raise ExportError(
                f"A copy of this {type(model).__name__} does not predict what the model itself does.\n"
                "Keep whatever its __call__ and hooks read in attributes, parameters or buffers."
            )
    return True


@contextmanager
def _restored(roots: Sequence[torch.nn.Module | None]) -> Iterator[None]:
    """Undo what a call does to these modules: modes, caches, first-call initialization and attributes that it sets."""
    stores = [vars(module) for root in roots if root is not None for module in root.modules()]
    values = [value for store in stores for value in store.values()]
    containers = [(each, each.copy()) for each in (*stores, *values) if isinstance(each, dict | list | set)]
    values += [value for each, _ in containers if isinstance(each, dict) for value in each.values()]
    tensors = {id(value): (value, value.detach().clone()) for value in values if isinstance(value, Tensor)}
    empty = [value for value in values if isinstance(value, PosteriorCache) and value.posterior is None]
    try:
        yield
    finally:
        for cache in empty:
            cache.clear()
        # Only what has changed is written, since another thread may be predicting.
        for tensor, before in tensors.values():
            if not tensor.is_sparse and not (tensor.shape == before.shape and tensor.allclose(before, 0, 0, True)):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.copy_(before) if tensor.shape == before.shape else before
        for container, saved in containers:
            if isinstance(container, list):
                container[:] = saved
            else:
                for key in set(container) - set(saved):
                    container.pop(key) if isinstance(container, dict) else container.remove(key)
                container.update(saved)
