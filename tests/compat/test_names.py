"""covary's names against the installed GPyTorch's. Each gap needs a reason in the migration guide's table."""

import importlib
import inspect
import pkgutil
import re
from functools import cache

import gpytorch
import linear_operator
import pytest
import torch
from support.shared import ROOT

import covary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def imported(path):
    try:
        return importlib.import_module(path)
    except ImportError:
        return None


@cache
def modules():
    """Each module of GPyTorch's that can be imported here, and ours at the same path, or None."""
    paths = ["gpytorch", *(module.name for module in pkgutil.walk_packages(gpytorch.__path__, "gpytorch."))]
    return [(theirs, imported(path.replace("gpytorch", "covary"))) for path in paths if (theirs := imported(path))]


def public_names(module):
    def defined_here(value):
        return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ == module.__name__

    defined = {name for name, value in vars(module).items() if name[0] != "_" and defined_here(value)}
    return sorted(name for name in {*getattr(module, "__all__", ()), *defined} if hasattr(module, name))


@cache
def counterparts():
    """From each of GPyTorch's classes and functions to ours."""
    return {
        getattr(theirs, name): getattr(ours, name)
        for theirs, ours in modules()
        for name in public_names(theirs)
        if hasattr(ours, name) and callable(getattr(theirs, name))
    }


def classes():
    """All but the lazy matrices, which are one class here."""
    pairs = [(theirs, ours) for theirs, ours in counterparts().items() if inspect.isclass(theirs)]
    return [(theirs, ours) for theirs, ours in pairs if not issubclass(theirs, linear_operator.LinearOperator)]


# Each of these yields the gaps that it finds, as dotted paths.


def missing_names():
    for theirs, ours in modules():
        absent = [name for name in public_names(theirs) if not hasattr(ours, name)]
        yield from [theirs.__name__] if ours is None else (f"{theirs.__name__}.{name}" for name in absent)


def split_identities():
    """A name is the same thing in its package and in its defining module."""
    for theirs, ours in counterparts().items():
        home = imported(theirs.__module__.replace("gpytorch", "covary"))
        if theirs.__module__.startswith("gpytorch") and getattr(home, theirs.__name__, ours) is not ours:
            yield f"{theirs.__module__}.{theirs.__name__}"


def members(theirs):
    """Each public member, with its path in the class that defines it."""
    for name in dir(theirs):
        if name[0] != "_" or name in ("__call__", "__getitem__"):
            owner = next(base for base in theirs.__mro__ if name in vars(base))
            yield name, f"{owner.__name__}.{name}"


def declares(ours, name):
    return hasattr(ours, name) or any(name in inspect.get_annotations(base) for base in ours.__mro__)


def missing_members():
    for theirs, ours in classes():
        for name, path in members(theirs):
            own, other = getattr(ours, name, None), getattr(theirs, name, None)
            read_only = isinstance(own, property) and own.fset is None
            if not declares(ours, name) or (read_only and getattr(other, "fset", None)):
                yield path


def missing_attributes():
    """On the instances of the classes that can be built without arguments."""
    for theirs, ours in classes():
        try:
            instance = theirs() if issubclass(theirs, torch.nn.Module) else None
        except Exception:
            continue
        if instance is not None:
            names, own = {*vars(instance), *instance._parameters, *instance._buffers, *instance._modules}, ours()
            yield from (f"{theirs.__name__}.{name}" for name in names if name[0] != "_" and not hasattr(own, name))


def same_default(theirs, ours):
    if theirs is inspect.Parameter.empty or repr(theirs) == repr(ours):
        return True
    if isinstance(theirs, torch.Size):
        return tuple(theirs) == tuple(ours or ())
    if isinstance(theirs, torch.nn.Softplus):
        return torch.allclose(theirs(torch.arange(-3.0, 30)), ours(torch.arange(-3.0, 30)))
    return callable(theirs) and counterparts().get(theirs) is ours


def unlike_arguments(theirs, ours, path, strictly):
    """Arguments must have the same names, places and defaults. Unless ``strictly``, ``**kwargs`` may take them."""
    try:
        wanted, offered = (list(inspect.signature(f).parameters.values()) for f in (theirs, ours))
    except (TypeError, ValueError):
        return
    takes_others = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in offered)
    if strictly and any(p.kind is p.VAR_KEYWORD for p in wanted) and not any(p.kind is p.VAR_KEYWORD for p in offered):
        yield f"{path}.kwargs"
    wanted, offered = (
        [p for p in side if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self"]
        for side in (wanted, offered)
    )
    for place, argument in enumerate(wanted):
        if place >= len(offered) and takes_others and not strictly:
            return
        own = offered[place] if place < len(offered) else None
        if own is None or own.name != argument.name or not same_default(argument.default, own.default):
            yield f"{path}.{argument.name}"


def unlike_constructors_and_functions():
    for theirs, ours in counterparts().items():
        pair = (theirs.__init__, ours.__init__) if inspect.isclass(theirs) else (theirs, ours)
        if inspect.isclass(theirs) and ours.__init__ is object.__init__:
            pair = theirs, ours
        if ours.__name__ == theirs.__name__:  # an earlier name passes everything on to today's
            yield from unlike_arguments(*pair, theirs.__name__, strictly=True)


def unlike_methods():
    for theirs, ours in classes():
        for name, path in members(theirs):
            method = getattr(theirs, name, None)
            if inspect.isroutine(method) and getattr(method, "__module__", "").startswith(("gpytorch", "linear_op")):
                yield from unlike_arguments(method, getattr(ours, name, None), path, strictly=False)


def missing_bases():
    for theirs, ours in classes():
        for base in theirs.__mro__[1:]:
            expected = base if base.__module__.startswith(("torch", "builtins")) else counterparts().get(base)
            if expected is not None and not issubclass(ours, expected):
                yield f"{theirs.__name__}.{base.__name__}"


def missing_operators():
    for name in linear_operator.operators.__all__:
        theirs, ours = getattr(linear_operator.operators, name), getattr(covary.operators, name, None)
        if ours is None:
            yield name
        elif inspect.isfunction(ours) and name != "to_linear_operator":
            yield from unlike_arguments(theirs, ours, name, strictly=False)
    matrix = covary.operators.to_linear_operator(torch.eye(2))
    for name, path in members(linear_operator.LinearOperator):
        if not hasattr(matrix, name) and name != "__call__":
            yield path


SEARCHES = [
    missing_names,
    split_identities,
    missing_members,
    missing_attributes,
    unlike_constructors_and_functions,
    unlike_methods,
    missing_bases,
    missing_operators,
]


@cache
def gaps(search):
    return sorted(set(search()))


def excuses():
    section = (ROOT / "docs/migrating.md").read_text().split("## What is missing")[1].split("\n## ")[0]
    rows = re.findall(r"^\|(.*`.*?)\|(.*\w.*)\|$", section, re.MULTILINE)
    return [name for names, _ in rows for name in re.findall(r"`(.+?)`", names)]


def covers(excuse, gap):
    return f".{excuse}." in f".{gap}."


@pytest.mark.parametrize("search", SEARCHES, ids=lambda search: search.__name__)
def test_whatever_differs_from_gpytorch_is_in_the_migration_guide(search):
    listed = excuses()
    unlisted = [gap for gap in gaps(search) if not any(covers(excuse, gap) for excuse in listed)]
    assert not unlisted, " ".join(unlisted)


def test_the_migration_guide_lists_nothing_that_is_here():
    found = [gap for search in SEARCHES for gap in gaps(search)]
    needless = [excuse for excuse in excuses() if not any(covers(excuse, gap) for gap in found)]
    assert not needless, " ".join(needless)


def test_names_that_gpytorch_has_dropped_are_not_offered():
    for ours, theirs in (covary.lazy, gpytorch.lazy), (covary.functions, gpytorch.functions):
        assert all(hasattr(theirs, name) for name in ours.__all__)
    assert not any(hasattr(covary, name) for name in ("add_diag", "delazify", "lazify"))


def test_every_name_that_covary_declares_resolves():
    packages = [covary, *(getattr(covary, name) for name in covary.__all__)]
    assert all(hasattr(package, name) for package in packages for name in getattr(package, "__all__", ()))
