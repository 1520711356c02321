"""`sample_paths`: whole functions from a posterior. They are a frozen copy of the model, so they ship as one does."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary import settings
from covary._runtime.entry import entry_point
from covary._runtime.randomness import seeded
from covary._runtime.tensors import as_points
from covary.deploy import calling
from covary.deploy.foreign import as_native
from covary.deploy.freezing import Source, condition, overwrite_last_inputs
from covary.deploy.gradients import Predict, with_input_gradients
from covary.deploy.members import Head, Outputs, Packed, packed, parts_to_serve
from covary.deploy.pipeline import Pipeline
from covary.deploy.predictor import Predictor
from covary.deploy.trimming import trim
from covary.models import GP, ApproximateGP, ExactGP, IndependentModelList
from covary.module.base import require_finite_parameters
from covary.posterior.pairing import FORWARD_ERRORS
from covary.sampling.matheron import Drawing, draw_paths, refuse
from covary.variational.strategy import strategies_of


def sample_paths(
    model: Any,
    count: int,
    seed: int | None = 0,
    *,
    frequencies: int = 1024,
    example: Tensor | Sequence[Tensor] | None = None,
) -> "Paths":
    r"""Draw functions from the posterior, which can then be evaluated anywhere, differentiated and exported.

    By Matheron's rule, with $f$ a draw from the centered prior in random features, and $e$ a draw of the noise:

    $$g(x) = m(x) + f(x) + k(x, X) (k(X, X) + \Sigma)^{-1} (y - m(X) - f(X) - e)$$

    A variational model has its inducing points for $X$, and a draw from $q(u)$ for $y$. Each path has frequencies of
    its own, so the paths are independent, and have exactly the posterior's mean and covariance.

    Args:
        model: An exact or variational GP, a list of them, or a module that holds one, in either mode. It is left as it
            is. Its kernels must be RBF, Matérn, RQ, periodic, cosine, spectral mixture, linear or constant.
        count: The number of paths.
        seed: The same seed gives the same paths, and leaves torch's generator alone. None takes a seed from it.
        frequencies: How many each path has for each term of the kernel. With more, it is closer to normal.
        example: Some inputs, for a model whose own call takes others than it holds.

    Returns:
        `Paths`, which map points ``[..., n, d]`` to values ``[count, ..., n]``.

    Raises:
        NotImplementedError: For any other kernel or strategy, which it names.

    Examples:
        >>> import covary
        >>> class Model(covary.models.ExactGP):
        ...     def __init__(self, x, y):
        ...         super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        ...         self.kernel = covary.kernels.MaternKernel()
        ...
        ...     def forward(self, x):
        ...         return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))
        >>> paths = covary.sample_paths(Model(torch.rand(20, 2), torch.randn(20)), 10)
        >>> paths(torch.rand(500, 2)).shape
        torch.Size([10, 500])
    """
    numbers = {"count": (count, 1), "frequencies": (frequencies, 1), "seed": (0 if seed is None else seed, 0)}
    for name, (value, least) in numbers.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    kind, (model, head, *_) = type(model).__name__, packed(model, None, None)
    if type(head) is not Head:
        raise TypeError(f"sample_paths takes a GP, or a module that holds one, not a {kind}.")
    model, _, given = as_native(model, None, example)
    source = Source(model, None, head, Outputs(False, False, False), given)
    random = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if seed is None else int(seed))
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        entry_point(),
        seeded(0, source.device),
        settings.prior_mode(False),
    ):
        pipeline = source.assembled(None, None)
        if calling.has_layers(pipeline):
            refuse(f"{kind}, which is a deep GP")
        if not (gps := list(_outermost_gps(pipeline))):
            refuse(f"{kind}, which is neither an ExactGP nor an ApproximateGP")
        is_wrapped = pipeline.is_custom or any(member.model not in gps for member in pipeline.members)
        points = _few_points(given or pipeline.known_points()[0] or getattr(gps[0], "train_inputs", None), count)
        before = _own_moments(pipeline, points, kind) if is_wrapped else []
        for gp in gps:
            require_finite_parameters(gp)
            draw_paths(gp, Drawing(int(count), int(frequencies), random))
        condition(pipeline, [])
        if before:
            _require_paths(pipeline, points, before, count, kind)
        trim(pipeline, points, for_graph=False)
        if points:
            overwrite_last_inputs(pipeline, points)
        pipeline.head = _PathsHead()
        # The export report tells inducing points that were learned from those that may be training rows.
        for (own, _), member in zip(parts_to_serve(source.model, None), pipeline.members, strict=True):
            for old, new in zip(strategies_of(own), strategies_of(member.model), strict=True):
                new.inducing_points.requires_grad_(old.inducing_points.requires_grad)
        return Paths(pipeline)


def _outermost_gps(module: torch.nn.Module) -> Iterator[GP]:
    """The GPs to draw from. One that is part of another's mean or noise goes on giving its moments."""
    if isinstance(module, ExactGP | ApproximateGP):
        yield module
    else:
        yield from dict.fromkeys(gp for child in module.children() for gp in _outermost_gps(child))


def _few_points(inputs: Sequence[Tensor] | None, count: int) -> list[Tensor]:
    """Some rows of the inputs, and not as many as there are paths, so that the two dimensions can be told apart."""
    rows = 3 if count == 2 else 2
    return [(x[:rows] if x.dim() == 1 else as_points(x)[..., :rows, :]).detach().clone() for x in inputs or ()]


def _moments(pipeline: Pipeline, points: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The mean, and the variance if there is one, of all that the members' own calls return."""
    outputs = (calling.called(member.model, None, points)[0] for member in pipeline.members)
    return [calling.moments_of(part) for output in outputs for part in calling.flattened(output)]


def _own_moments(pipeline: Pipeline, points: Sequence[Tensor], kind: str) -> list[Sequence[Tensor]]:
    """`_moments` under the usual posterior. Conditioning also notes the keywords that the user's call passes on."""
    advice = f"This {kind} has a call of its own, which must be tried. Pass inputs that it takes as example=x."
    if not points:
        raise ValueError(advice)
    for member in pipeline.members:
        member.condition(Outputs(True, False, False), points)
    try:
        return _moments(pipeline, points)
    except FORWARD_ERRORS as error:
        raise ValueError(advice) from error


def _require_paths(
    pipeline: Pipeline, points: Sequence[Tensor], before: list[Sequence[Tensor]], count: int, kind: str
) -> None:
    """Refuse a call of the user's that mixes the paths up, or that adds uncertainty of its own to them."""
    mixed = f"this {kind}, whose own call or hooks do not keep a further first batch dimension"
    try:
        after, again = _moments(pipeline, points), _moments(pipeline, points)
    except FORWARD_ERRORS as error:
        refuse(f"{mixed} ({error})")
    for old, new, repeated in zip(before, after, again, strict=True):
        if new[0].shape != (count, *old[0].shape):
            refuse(mixed)
        if not torch.equal(new[0], repeated[0]) or (len(old) > 1 and new[1].max() > 1e-3 * old[1].max()):
            refuse(f"this {kind}, whose own call or hooks add noise to the function")


class _PathsHead(Head):
    """Names the mean, which holds the paths, and gives each path its gradient."""

    def outputs(self, asked: Outputs) -> Outputs:
        if asked.covariance or asked.quantiles:
            raise ValueError("Sample paths have no covariance or quantiles. Leave those out.")
        return asked._replace(variance=False)

    def names(self, outputs: Outputs) -> list[str]:
        return [name.replace("mean", "paths") for name in outputs.names]

    def with_gradients(self, moments: Predict, points: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
        layout: list[int] = []

        def as_tasks(inputs: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
            (values,), tasks = moments(inputs)
            values = values.movedim(0, -1)
            layout[:] = values.shape[-1 - tasks :]
            return [values.flatten(-1 - tasks)], True

        values, slopes = with_input_gradients(as_tasks, points, count)
        return values.unflatten(-1, layout).movedim(-1, 0), slopes.unflatten(-2, layout).movedim(-2, 0)


class Paths(Predictor):
    """What `sample_paths` returns: ``paths(x)`` is ``[count, ..., n]`` for points ``[..., n, d]``.

    The model's batch is among the ``...``, and its tasks, if it has any, come last. It owns its tensors, and can be
    cast, moved, pickled, or given to `freeze` and `export`.
    """

    def _covary_pack(self, dtype: torch.dtype | None, likelihood: Any) -> Packed:
        if likelihood is not None:
            raise ValueError("Sample paths are of the latent function. Leave likelihood out.")
        pipeline = self._pipeline
        models = [member.model for member in pipeline.members]
        sizes = [part.train_inputs[0].shape[-2] for gp, part in pipeline.posteriors() if isinstance(gp, ExactGP)]
        model = IndependentModelList(*models) if pipeline.is_list else models[0]
        return Packed(model, pipeline.head, {"training_size": sum(sizes) or None}, [])
