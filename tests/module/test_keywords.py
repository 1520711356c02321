"""No keyword of a kernel, mean or likelihood is dropped without a word, in a constructor or in a call."""

import inspect

import pytest
import torch
from support import overriding
from support.oracles import close
from support.overriding import KERNELS, LIKELIHOODS, MEANS, PARTS, built

import covary
from covary import kernels, likelihoods
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import GPInputWarning, ShapeError

pytestmark = pytest.mark.filterwarnings("error::covary.errors.GPInputWarning")

REFUSALS = (TypeError, ValueError, GPInputWarning)


def with_keyword(part, name, value):
    subjects = []

    def adapt(kind):
        return lambda *args, **kwargs: subjects.append(kind(*args, **kwargs | {name: value})) or subjects[-1]

    PARTS[part](covary, adapt)
    return subjects[0]


def keywords(part):
    """Those that the class or any of its bases names, and those that GPyTorch reads from ``**kwargs``."""
    bases = [base for base in overriding.subject_class(part, covary).__mro__ if "__init__" in vars(base)]
    return {name for base in bases for name in inspect.signature(base.__init__).parameters} | {"noise_prior", "prior"}


@pytest.mark.parametrize("part", PARTS)
def test_an_unknown_keyword_of_a_constructor_is_named(part):
    with pytest.raises(REFUSALS, match="flavor"):
        with_keyword(part, "flavor", 1)


@pytest.mark.parametrize("part", PARTS)
def test_each_prior_and_constraint_is_registered_or_refused(part):
    for name in sorted(keywords(part)):
        if not name.endswith(("prior", "constraint")):
            continue
        is_prior = name.endswith("prior")
        value = covary.priors.NormalPrior(0.0, 1.0) if is_prior else covary.constraints.Interval(0.01, 9.0)
        try:
            subject = with_keyword(part, name, value)
        except REFUSALS:
            continue
        registered = [prior for _, _, prior, _, _ in subject.named_priors()] if is_prior else list(subject.modules())
        assert any(found is value for found in registered), name


@pytest.mark.parametrize("part", [part for part in KERNELS if part != "task_index"])  # which is never called
def test_a_kernel_s_active_dims_select_its_features_or_are_refused(part):
    x = built(part, covary).points(4)
    wide, columns = torch.cat([torch.full_like(x[:, :1], 0.25), x], -1), list(range(1, x.shape[-1] + 1))
    try:
        torch.manual_seed(0)
        selecting = with_keyword(part, "active_dims", columns)
    except REFUSALS:
        return
    found = selecting(wide).to_dense()
    selecting.active_dims = None
    close(found, selecting(x).to_dense())


@pytest.mark.parametrize("part", KERNELS)
def test_a_kernel_names_a_keyword_of_a_call_that_nothing_reads(part):
    model = built(part, covary)
    with pytest.warns(GPInputWarning, match="ignores lengthscale=") as caught:
        model.kernel(model.points(3), lengthscale=2.0).to_dense()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_keyword_reaches_the_user_s_kernel_among_built_in_ones():
    class Tilted(kernels.Kernel):
        def __init__(self):
            super().__init__()
            self.base = kernels.RBFKernel()

        def forward(self, x1, x2, **params):
            return params["tilt"] * self.base(x1, x2, **params).to_dense()

    x = torch.rand(3, 2)
    close((Tilted() + kernels.RBFKernel())(x, tilt=2.0).to_dense(), 3 * kernels.RBFKernel()(x).to_dense())


@pytest.mark.parametrize("part", KERNELS)
def test_a_kernel_is_split_by_feature_or_refuses(part):
    model = built(part, covary)
    x = model.points(3)
    try:
        each = model.kernel(x, last_dim_is_batch=True).to_dense()
    except RuntimeError as error:
        assert "last_dim_is_batch" in str(error)
    else:
        assert each.shape[:-2] == (x.shape[-1] if model.kernel.active_dims is None else len(model.kernel.active_dims),)
        assert len(each) == 1 or part == "constant" or not torch.allclose(each[0], each[1])


def test_a_forward_that_ignores_the_split_by_feature_is_refused():
    class Dot(kernels.Kernel):
        def forward(self, x1, x2, **params):
            return x1 @ x2.mT

    with pytest.raises(NotImplementedError, match="ignores last_dim_is_batch"):
        kernels.AdditiveStructureKernel(Dot(), 2)(torch.rand(3, 2)).to_dense()


@pytest.mark.parametrize("part", MEANS)
def test_a_mean_refuses_keywords_in_a_call(part):
    with pytest.raises(TypeError, match="flavor"):
        built(part, covary).mean(torch.rand(3, 2), flavor=1)


def calls(part):
    """Each way to call a model's likelihood, as a function of the keywords; and its latent function."""
    model = built(part, covary).train()
    exact = hasattr(model, "train_inputs")
    x, y = (model.train_inputs[0], model.train_targets) if exact else (model.x, model.y)
    f, likelihood = model(x), model.likelihood
    return (
        f,
        [
            lambda **kwargs: likelihood(f, [x], **kwargs).variance,
            lambda **kwargs: likelihood(f.mean, [x], **kwargs).variance,
            lambda **kwargs: likelihood.expected_log_prob(y, f, [x], **kwargs),
            lambda **kwargs: likelihood.log_marginal(y, f, [x], **kwargs),
        ],
        y,
        likelihood,
    )


@pytest.mark.parametrize("part", [*LIKELIHOODS, *overriding.NOISE_MODELS])
def test_noise_in_a_call_is_used_or_refused(part):
    f, each_call, y, likelihood = calls(part)
    noise = 7 + torch.rand(f.mean.shape)
    if not isinstance(likelihood, likelihoods._GaussianLikelihoodBase):
        for call in each_call:
            with pytest.raises(TypeError, match="cannot use noise="):
                call(noise=noise)
        return
    total, normal = noise + getattr(likelihood, "second_noise", 0), torch.distributions.Normal
    scores = [
        normal(f.mean, total.sqrt()).log_prob(y) - f.variance / total / 2,
        normal(f.mean, (f.variance + total).sqrt()).log_prob(y),
    ]
    expected = [f.variance + total, total, *(score.sum(-1) if len(f.event_shape) == 2 else score for score in scores)]
    close([call(noise=noise) for call in each_call], expected)


@pytest.mark.parametrize("part", [*LIKELIHOODS, *overriding.NOISE_MODELS])
def test_a_likelihood_names_a_keyword_of_a_call_that_nothing_reads(part):
    for call in calls(part)[1]:
        with pytest.warns(GPInputWarning, match="ignores nosie="):
            call(nosie=torch.ones(6))


@pytest.mark.parametrize("part", ["gaussian", "tasks", "hadamard", "predicted_noise"])
def test_a_fantasy_refuses_noise_that_its_likelihood_cannot_keep(part):
    model = built(part, covary).eval()
    y = model.train_targets[:2]
    with pytest.raises(TypeError, match="cannot keep the noise="):
        model.get_fantasy_model(model.points(2), y, noise=torch.ones_like(y))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: likelihoods.MultitaskGaussianLikelihood(2, rank=1, has_task_noise=False), "rank"),
        (lambda: likelihoods.SoftmaxLikelihood(2, 3, mixing_weights=False), "num_features"),
        (lambda: likelihoods.DirichletClassificationLikelihood(torch.arange(3), batch_shape=[2]), "batch_shape"),
        (lambda: likelihoods.FixedNoiseGaussianLikelihood(torch.ones(3), learn_noise=True), "learn_noise"),
    ],
)
def test_a_keyword_that_the_other_arguments_leave_idle_is_named(build, name):
    with pytest.warns(GPInputWarning, match=f"ignores {name}="):
        build()


def test_noise_of_the_wrong_shape_or_sign_or_given_twice_is_refused():
    two_tasks, one = (
        MultitaskMultivariateNormal(torch.zeros(3, 2), torch.eye(6)),
        MultivariateNormal(torch.zeros(3), torch.eye(3)),
    )
    for shape in [(2,), (3,), (6,), (4, 2)]:
        with pytest.raises(ShapeError):
            likelihoods.MultitaskGaussianLikelihood(2)(two_tasks, noise=torch.ones(shape))
    with pytest.raises(covary.errors.OutOfBoundsError, match="smallest value is -1"):
        likelihoods.GaussianLikelihood()(one, noise=-torch.ones(3))
    with pytest.raises(ShapeError, match="each of the 1 members"):
        likelihoods.LikelihoodList(likelihoods.GaussianLikelihood())(one, noise=[torch.ones(3)] * 2)
    with pytest.raises(TypeError, match="not both"):
        likelihoods.DirichletClassificationLikelihood(torch.arange(3))(
            one, targets=torch.arange(3), noise=torch.ones(3)
        )
