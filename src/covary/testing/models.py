"""What every model promises."""

import copy
import math
import pickle
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from covary import settings
from covary._runtime.tensors import as_points
from covary.deploy import export, freeze
from covary.deploy.observations import is_gaussian
from covary.errors import NanError, ShapeError
from covary.inspection import inspect
from covary.likelihoods import Likelihood
from covary.likelihoods.base import extra_arguments
from covary.mlls.laplace import evidence_of
from covary.models import GP, ExactGP
from covary.models.deep_gps import DeepGP
from covary.models.exact_conditioning import solver_of
from covary.testing.suite import (
    check,
    floats_as,
    require,
    require_close,
    require_error,
    require_instance,
    require_true_gradient,
    seeded,
    with_gradients,
)
from covary.training.stochastic.families import default_objective
from covary.variational import _NaturalVariationalDistribution
from covary.variational.fitting import set_minibatch
from covary.variational.strategy import strategies_of

_MANY = 3000


@with_gradients()
def check_model(
    model: GP,
    x: Tensor | None = None,
    y: Tensor | None = None,
    *,
    likelihood: Likelihood | None = None,
    formats: Sequence[str] = (".pt",),
    skip: Collection[str] = (),
) -> None:
    """Check a model's gradients, its errors on bad input, copying, staleness, memory, leaks and export, in float64.

    Args:
        model: An exact GP with its data, or a variational GP. A few dozen points are enough.
        x, y, likelihood: A variational GP's inputs ``[n, d]``, targets ``[n]`` and likelihood, as for `covary.fit`.
        formats: The file endings to export to.
        skip: The names of promises to leave out.

    Raises:
        ConformanceError: Listing every promise that is broken.
    """
    require_instance(model, GP)
    check(model, [ModelPromises(model, x, y, likelihood, formats)], skip)


class ModelPromises:
    """The suite for any model. Each public method checks one promise, which its docstring states in the error."""

    def __init__(self, model: Any, x: Any, y: Any, likelihood: Any, formats: Sequence[str]) -> None:
        self._exact, self._formats = isinstance(model, ExactGP), [formats] if isinstance(formats, str) else formats
        if self._exact:
            inputs, y, likelihood = model.train_inputs, model.train_targets, model.likelihood
        else:
            inputs = None if x is None else [as_points(x)]
        if inputs is None or y is None or likelihood is None:
            raise TypeError("Give an exact GP with its training data, or a variational GP with x, y and likelihood=.")
        self._inputs, self._targets = [floats_as(x) for x in inputs], floats_as(y)
        self._original = torch.nn.ModuleList(copy.deepcopy([model, likelihood])).double()
        # A forward may set itself up at its first call. If that fails, the promises say so.
        try:
            seeded(self._objective, *self._original)
        except Exception:
            self._original = torch.nn.ModuleList(copy.deepcopy([model, likelihood])).double()

    def _fresh(self) -> Any:
        return copy.deepcopy(self._original).eval()

    def _queries(self, count: int = 5) -> list[Tensor]:
        """Points near the data. Whole-numbered columns stay whole, as they may be indices."""
        rows = torch.arange(count, device="cpu") % self._inputs[0].shape[-2]
        chosen = [x.reshape(-1, *x.shape[-2:])[0][rows] for x in self._inputs]
        return [torch.where((x == x.round()).all(0), x, (0.9 * x + 0.1 * x.roll(1, 0)).to(x.dtype)) for x in chosen]

    def _objective(self, model: Any, likelihood: Any, targets: Tensor | None = None) -> Tensor:
        targets = self._targets if targets is None else targets
        for strategy in () if self._exact else strategies_of(model):
            set_minibatch(strategy, torch.arange(self._inputs[0].shape[-2], device=targets.device))
        output = model.train()(*(model.train_inputs if self._exact else self._inputs))
        if self._exact:
            return evidence_of(model)(output, targets, *extra_arguments(likelihood, model.train_inputs)).sum()
        objective = default_objective(model, likelihood.train(), self._inputs[0].shape[-2])
        return objective(output, targets, *extra_arguments(likelihood, self._inputs)).sum()

    def _moments(self, model: Any, inputs: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        prediction = seeded(model, *(inputs or self._queries()))
        return prediction.mean, prediction.variance

    def objective_gradient(self) -> None:
        """The objective's gradient matches finite differences."""
        both = self._fresh()
        natural = [q for q in both.modules() if isinstance(q, _NaturalVariationalDistribution)]  # they get natural ones
        exempt = {p for q in natural for p in q.parameters()}
        learned = [p for p in both.parameters() if p.requires_grad and p not in exempt]
        require_true_gradient(lambda: self._objective(*both), learned)

    def prediction_gradient(self) -> None:
        """A prediction's gradient at the test points matches finite differences."""
        model, (x, *others) = self._fresh()[0], self._queries()
        if x.is_floating_point():
            shift, free = torch.zeros_like(x, requires_grad=True), (x != x.round()).any(0)
            require_true_gradient(lambda: torch.add(*self._moments(model, [x + shift * free, *others])).sum(), [shift])

    def repeated_backward(self) -> None:
        """In eval mode, a second backward pass gives what the first did."""
        model = self._fresh()[0]
        learned = [p for p in model.parameters() if p.requires_grad]
        if learned:
            totals = (torch.add(*self._moments(model)).sum() for _ in range(2))
            first, second = (torch.autograd.grad(total, learned, materialize_grads=True) for total in totals)
            require_close(second, first)

    def joint_covariance(self) -> None:
        """The predicted covariance is symmetric, positive semi-definite, and has the variances on its diagonal."""
        prediction = self._fresh()[0](*self._queries()).as_interleaved()
        matrix = prediction.covariance_matrix.detach()
        require_close(matrix.mT, matrix)
        require_close(matrix.diagonal(dim1=-2, dim2=-1).reshape(prediction.mean.shape), prediction.variance)
        require(torch.linalg.eigvalsh(matrix).min() > -1e-7 * matrix.abs().max(), "An eigenvalue is negative.")

    def independent_rows(self) -> None:
        """A point's prediction does not depend on the other test points."""
        predictor, queries = freeze(self._fresh()[0]), self._queries()
        together, alone = predictor(*queries), predictor(*[x[:1] for x in queries])
        axis = -1 if together[0].shape[-1] != alone[0].shape[-1] else -2
        require_close(alone, [moment.narrow(axis, 0, 1) for moment in together])

    def bad_values(self) -> None:
        """NaN in test inputs, targets or parameters raises NanError."""
        (model, likelihood), (x, *others) = self._fresh(), self._queries()
        if x.is_floating_point():
            require_error(NanError, self._moments, model, [x.index_fill(0, x.new_ones(1).long(), math.nan), *others])
        if self._targets.is_floating_point():
            require_error(NanError, self._objective, model, likelihood, self._targets * math.nan)
        if own := [p for p in model.parameters() if p not in {*likelihood.parameters()}]:
            own[-1].data.fill_(math.nan)
            require_error(NanError, self._objective, model, likelihood)
            require_error(NanError, self._moments, model.eval())

    def bad_shapes(self) -> None:
        """Test inputs with too many features raise ShapeError."""
        x, *others = self._queries()
        require_error(ShapeError, self._moments, self._fresh()[0], [torch.cat([x, x], -1), *others])

    def copying(self) -> None:
        """A copy, a pickle and a state dict of a used model predict as it did, whatever then happens to it."""
        model, likelihood = self._fresh()
        self._objective(model, likelihood)
        twins = [copy.deepcopy(model), _disturbed(self._fresh()[0])]
        expected = self._moments(model.eval())
        twins[1].load_state_dict(model.state_dict())
        if _has_importable_classes(model):
            twins.append(pickle.loads(pickle.dumps(model)))
        _disturbed(model)
        for twin in twins:
            require_close(self._moments(twin.eval()), expected)

    def staleness(self) -> None:
        """A change in eval mode reaches the next prediction, and not one that was made before it."""
        model = self._fresh()[0]
        expected = self._moments(model)
        with torch.no_grad():
            before = seeded(model, *self._queries())
        _disturbed(model)
        require_close((before.mean, before.variance), expected)
        require_close(self._moments(model), self._moments(copy.deepcopy(model)))

    def casting(self) -> None:
        """Cast to float32 after a prediction, the model predicts the same in float32."""
        model = self._fresh()[0]
        with settings.variational_cholesky_jitter(1e-4, 1e-4):  # by default it depends on the dtype
            expected = self._moments(model)
            found = self._moments(model.float(), [floats_as(x, torch.float32) for x in self._queries()])
        require({moment.dtype for moment in found} == {torch.float32}, "The prediction is not in float32.")
        if not isinstance(model, DeepGP):  # one seed draws other samples in another dtype
            require_close(found, expected, 1e-2)

    def memory(self) -> None:
        """Variances at many test points need no matrix over all of them."""
        model, queries = self._fresh()[0], self._queries(_MANY)
        self._moments(model)
        with torch.no_grad(), _LargestTensor() as largest:
            members = self._moments(model, queries)[0].numel() / _MANY
        require(largest.entries < members * _MANY**2 / 2, f"A tensor had {largest.entries:,} entries.")

    def freezing(self) -> None:
        """A frozen copy predicts as the model does."""
        model = self._fresh()[0]
        predictor = freeze(model)
        sampled = isinstance(model, DeepGP)  # then it uses fixed draws, and must only be repeatable
        require_close(predictor(*self._queries()), predictor(*self._queries()) if sampled else self._moments(model))

    def leaks(self) -> None:
        """`covary.inspect` finds no leak in training, in prediction or in a frozen copy."""
        model, likelihood = self._fresh()
        reports = [
            # The data are passed only to tell it the inputs' device.
            inspect(lambda *_: self._objective(model, likelihood), self._targets, *self._inputs),
            inspect(model.eval(), *self._queries()),
            inspect(freeze(model), *self._queries(100)),  # too many for its traces, which it renews when it moves
        ]
        found = [str(problem) for report in reports for problem in (*report.leaks, *report.notes)]
        require(not found, " ".join(found[:3]))

    def exporting(self) -> None:
        """Each file passes the verification of `export`."""
        with tempfile.TemporaryDirectory() as folder:
            for ending in self._formats:
                model, likelihood = self._fresh()
                # A Gaussian likelihood only adds noise, which may not be known at the test points.
                observed = None if is_gaussian(likelihood) else likelihood
                export(model, Path(folder, f"model{ending}"), likelihood=observed, example=self._queries())


def _has_importable_classes(model: torch.nn.Module) -> bool:
    try:
        pickle.dumps(
            [
                type(part)
                for module in model.modules()
                for part in (module, isinstance(module, ExactGP) and solver_of(module))
            ]
        )
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _disturbed(model: Any) -> Any:
    """The model, with every parameter changed a little in place."""
    for parameter in model.parameters():
        parameter.data.mul_(1.01).add_(0.001)
    return model


class _LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.layout == torch.strided:
            self.entries = max(self.entries, result.untyped_storage().nbytes() // result.element_size())
        return result
