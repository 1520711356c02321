"""The recipe for labels: a GP classifier by expectation propagation, whose classes share one kernel."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.modes import jitter_log
from covary.automatic.building import bent_scaling
from covary.automatic.class_kernels import ClassKernel
from covary.automatic.kernel_text import as_text
from covary.automatic.methods import method_for
from covary.automatic.models import Data, Method, TableGP
from covary.automatic.propagation import Cavity, Labels, Sites, Softmax
from covary.automatic.recipes import Fit, Member, Task
from covary.covariance import Dense
from covary.kernels import Kernel
from covary.solvers import Cholesky

log = logging.getLogger("covary.sklearn")

_MAX_STEPS, _MAX_SWEEPS = 30, 12
_TOLERANCE_NATS = 0.3  # the search stops when a step's predicted gain in log evidence is below this
_TOLERANCE_CHANCE = 0.003  # EP stops when a sweep changes the mean leave-one-out probability by less
_MAX_DESIGN_ROWS = 64


def classification(task: Task) -> Fit:
    """Learn the kernel on as many rows as is cheap, and then the sites of as many as fit in memory."""
    data = task.data if task.kernel is not None else replace(task.data, scaling=bent_scaling(task.data, task.columns))
    prior = ClassKernel(replace(task, data=data))
    method, rows = _method_and_rows(task, data, prior.kernel)
    learned = _learning_rows(task)
    few = Labels(task.y[learned].unique(return_inverse=True)[1])
    log.info("Learning the hyperparameters of %s from %s rows", as_text(prior.kernel), f"{len(learned):,}")
    with jitter_log(set()), torch.enable_grad():
        sites, evidence = _learn(prior, data.features[learned], few)
    log.info("Conditioning on %s rows (%s)", f"{len(rows):,}", method.name)
    labels, held, kernel = Labels(task.y[rows]), data.rows(rows), prior.kernel.requires_grad_(False)
    if not torch.equal(rows, learned):
        cavity = _unconditioned(kernel, held.features, labels)
        if len(few.counts) == task.classes:
            cavity = Cavity(*_regression(data.rows(learned), sites, kernel, Method("dense", {})).moments(held.x))
        sites = labels.sites(cavity)
    gp, cavity = _propagate(held, labels, sites, kernel, method)
    link = Softmax.fitted(labels, cavity, Labels(task.y).bias)
    return Fit([Member(gp, link, rows=rows)], evidence / len(learned), len(learned))


def _learn(prior: ClassKernel, features: Tensor, labels: Labels) -> tuple[Sites, float]:
    """Climb the evidence, and return the last sites and its value.

    Where the sites have converged, the evidence has the gradient of the regression on them. That same backward pass
    gives the cavities, so sites and hyperparameters move together (Hernández-Lobato and Hernández-Lobato 2016). No
    line search can follow such a moving objective. Each step grows while its gradient keeps its sign, as in Rprop.
    """
    steps = prior.first_steps
    point, before = 0 * steps, 0 * steps
    sites = labels.sites(_unconditioned(prior.kernel, features, labels))
    for count in range(_MAX_STEPS):
        targets, noise = (each.clone().requires_grad_() for each in sites)
        covariance = prior.kernel(features)
        if noise.dim() > 1:  # evaluated once, and not for each class
            covariance = Dense(covariance.to_dense())
        value = Cholesky().log_density(covariance.add_diagonal(noise), targets).sum()
        gradient, (by_targets, by_noise) = prior.gradient(value, point, [targets, noise])
        precision = by_targets.square() - 2 * by_noise  # the diagonal of (K + noise)^-1
        cavity = sites.cavity(sites.targets + by_targets / precision, 1 / precision)
        evidence, sites = labels.log_evidence(sites, cavity, value.item()), sites.toward(labels.sites(cavity))
        if count < 1:
            continue
        agrees = gradient * before
        steps = np.minimum(steps * np.where(agrees > 0, 1.2, np.where(agrees < 0, 0.5, 1)), 2 * prior.first_steps)
        if count + 1 == _MAX_STEPS or (count > 4 and np.abs(gradient) @ steps < _TOLERANCE_NATS):
            break
        before = np.where(agrees < 0, 0, gradient)
        point = point + np.sign(gradient) * steps
        prior.assign(point)
    log.debug("Log evidence %.1f after %d steps", evidence, count)
    return sites, evidence


@torch.no_grad()
def _unconditioned(kernel: Kernel, features: Tensor, labels: Labels) -> Cavity:
    variance = kernel(features, diag=True).expand(labels.shape)
    return Cavity(torch.zeros_like(variance), variance)


def _regression(data: Data, sites: Sites, kernel: Kernel, method: Method) -> TableGP:
    return TableGP.at(replace(data, y=sites.targets, noise=sites.noise), kernel, method, 0.0, 1.0)


def _propagate(data: Data, labels: Labels, sites: Sites, kernel: Kernel, method: Method) -> tuple[TableGP, Cavity]:
    """Run EP sweeps until the leave-one-out predictions converge."""
    link, before = Softmax(labels.bias).to(data.x.device), None
    weights = 1 / (labels.counts[labels.codes] * len(labels.counts))  # so that a rare class counts too
    for _ in range(_MAX_SWEEPS):
        gp = _regression(data, sites, kernel, method)
        cavity = sites.cavity(*gp.leave_one_out())
        chances = link(*cavity).gather(-1, labels.codes.unsqueeze(-1)).squeeze(-1)
        if before is not None and (chances - before).abs() @ weights < _TOLERANCE_CHANCE:
            break
        sites, before = sites.toward(labels.sites(cavity)), chances
    return gp, cavity


def _functions(classes: int) -> int:
    return 1 if classes == 2 else classes


def _without_copies(task: Task) -> Tensor:
    """All rows, unless those with equal inputs never differ in their labels.

    Then they are copies, as oversampling makes, and would teach the kernel to memorize. A small design is no such case.
    """
    _, first, groups = np.unique(task.data.x.cpu().numpy(), True, True, axis=0)
    codes = task.y.cpu().numpy()
    are_copies = len(first) > _MAX_DESIGN_ROWS and (codes == codes[first][groups.ravel()]).all()
    return task.y.new_tensor(np.sort(first) if are_copies else np.arange(len(codes)))


def _learning_rows(task: Task) -> Tensor:
    """The rows to learn the kernel from. All classes share it, so the rows of a few classes are enough."""
    counts = torch.bincount(task.y).cpu().numpy()
    chosen = task.random.choice(len(counts), min(len(counts), sizes.AUTO_LEARNED_CLASSES), False, counts / counts.sum())
    rows = _without_copies(task)
    rows = rows[torch.isin(task.y[rows], task.y.new_tensor(chosen))]
    most = round(sizes.AUTO_LEARNED_LABELS / _functions(len(chosen)) ** (1 / 3))
    return rows[_balanced(task.y[rows], most, task.random)]


def _balanced(codes: Tensor, most: int, random: np.random.RandomState) -> Tensor:
    """The positions of ``most`` rows, or of all. Only the commonest classes are thinned.

    Under a softmax that changes the bias alone (Prentice and Pyke 1979).
    """
    order = random.permutation(len(codes))
    shuffled = codes.cpu().numpy()[order]
    by_class, ranks = shuffled.argsort(kind="stable"), np.empty(len(codes), int)
    ranks[by_class] = np.arange(len(codes)) - np.searchsorted(shuffled[by_class], shuffled[by_class])
    return codes.new_tensor(np.sort(order[ranks.argsort(kind="stable")[:most]]))


def _method_and_rows(task: Task, data: Data, kernel: Kernel) -> tuple[Method, Tensor]:
    """Each class has a factor of its own, so more classes leave room for fewer rows or inducing points."""
    functions, name, most = _functions(task.classes), task.method, len(data)
    if name == "auto":  # a row's neighbors say too little about a rare class
        name = "dense" if functions * len(data) ** 3 <= sizes.AUTO_DENSE_LABELS**3 else "variational"
    method = method_for(name, data, kernel, task.kernel is not None, task.random)
    if method.inducing is not None:
        work = sizes.AUTO_CLASS_WORK // functions
        inducing = method.inducing[: max(math.isqrt(work // len(data)), sizes.AUTO_MIN_CLASS_INDUCING)]
        method, most = (
            replace(method, inducing=inducing),
            work // (len(inducing) * max(len(inducing), sizes.AUTO_MIN_CLASS_INDUCING)),
        )
    return method, _balanced(task.y, most, task.random)
