"""The public surface, as the lines of `surface.txt`. Run this file to rewrite that record."""

import ast
import inspect
from enum import EnumType
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import typer

from covary.cli.commands import app
from covary.covariance import Covariance
from covary.solvers import Conditional, Solver

RECORD = Path(__file__).with_suffix(".txt")

# What `covary.__all__` leaves out, because it needs an extra or holds only what the main functions return.
_FURTHER = "training deploy sampling inspection sklearn botorch botorch.ax"
_SPECIAL = "__call__ __enter__ __getitem__ __add__ __sub__ __mul__ __truediv__ __matmul__ __radd__ __rmul__"
# Users receive these, and never construct them.
_RESULTS = "Adapter Column ExportReport FitReport Leak NormalMixture Operation Predictor Report SamplingReport Source"
_RESULTS += " Summary Value"
_GENERATED = {"set_fit_request", "set_predict_request", "set_score_request"}  # by scikit-learn, and no promises
_SOLVER_INTERNALS = {"accepts", "traits"}  # their types, `Structure` and `Traits`, are internal
# How covary's own packages work on a covariance expression. Users get only its tensor-like methods.
_NODE_PROTOCOL = """as_node rescaled solve_columns
anchor autograd_copies cholesky_factor column_points compute_dense compute_diagonal compute_shape
converted_like cross_with fast_matmul first_tensor has_fast_matmul is_splittable is_tileable leaves map_leaves
map_tensors prepared prepared_without_sync replace require_square submatrix tensors to_dense_checked with_anchor
with_batch_op with_tensors zero_scalar"""


def _modules(path):
    module = import_module(path)
    yield path, module
    for name in getattr(module, "__all__", ()):
        if inspect.ismodule(getattr(module, name)):
            yield from _modules(f"{path}.{name}")


@cache
def names():
    """From each public name to what it is."""
    modules = [pair for root in ["covary", *(f"covary.{name}" for name in _FURTHER.split())] for pair in _modules(root)]
    found = {}
    for path, module in sorted(modules, key=lambda pair: pair[0] == "covary"):
        listed = [*getattr(module, "__all__", ()), *["load", "save"] * (path == "covary")]
        found |= {path: module} | {f"{path}.{name}": getattr(module, name) for name in sorted(listed)}
    # The main functions come first, and the other short names last.
    short = {name: found[name] for name in found if name.count(".") == 1 and _is_main_function(found[name])}
    return short | found


def _is_main_function(value):
    return inspect.isfunction(value) and (
        value.__name__ == "from_gpytorch" or value.__module__.split(".")[1] in _FURTHER.split()
    )


@cache
def main_names():
    """From each public class, function and module to the name under which it is described."""

    def remoteness(name):  # its own name, or else the shortest
        return not name.endswith(f".{names()[name].__name__}") and len(name)

    return {names()[name]: name for name in sorted(names(), key=remoteness)[::-1]}


def members(kind):
    """The public members that a class, or an internal base of it, defines."""
    public = [base for base in kind.__mro__[1:] if base in main_names()]
    owners = [c for c in kind.__mro__ if c.__module__.startswith("covary") and not any(c in b.__mro__ for b in public)]
    found = {name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner))}
    found |= {*getattr(kind, "__dataclass_fields__", ())}
    found -= {*_NODE_PROTOCOL.split()} if issubclass(kind, Covariance) else set()
    found -= _SOLVER_INTERNALS if issubclass(kind, Solver | Conditional) else set()
    return sorted(name for name in found - _GENERATED if name[0] != "_" or name in _SPECIAL.split())


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    if value is inspect.Parameter.empty:
        return value
    return _Text(getattr(value, "__name__", "...") if callable(value) or "<" in repr(value) else repr(value))


def signature(value):
    """Without annotations, and empty for what is not called."""
    if inspect.isclass(value):
        value = value.__init__
    if not inspect.isroutine(value) or isinstance(value, cached_property) or inspect.ismethoddescriptor(value):
        return ""
    kept = [p for p in inspect.signature(value).parameters.values() if p.name != "self" and p.name[0] != "_"]
    return str(inspect.Signature([p.replace(annotation=p.empty, default=_default(p.default)) for p in kept]))


def _described(name, kind, member):
    return f"{name}.{member}{signature(getattr(kind, member, None))}"


def _python(inherited):
    for name, value in names().items():
        if main_names()[value] != name:
            yield f"{name} = {main_names()[value]}"
            continue
        if inspect.ismodule(value):
            yield f"{name} is a module"
        else:
            yield name if name.split(".")[-1] in _RESULTS.split() else name + (signature(value) or "()")
        if inspect.isclass(value):
            bases = [base for base in value.__mro__[1:] if base in main_names() or base.__module__ == "builtins"][:-1]
            nearest = [base for base in bases if not any(base in other.__mro__[1:] for other in bases)]
            yield from (
                f"{name} is a {main_names().get(base, base.__name__)}" for base in (bases if inherited else nearest)
            )
            owners = [value, *(base for base in bases if inherited and base in main_names())]
            yield from (_described(name, value, member) for owner in owners for member in members(owner))


def _command_line(path, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield " ".join([path, *(p.name.upper() for p in arguments)])
    for option in (p for p in command.params if p not in arguments):
        takes = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
        default = "required" if option.required else f"default {option.default}"
        yield from (f"{path} {flag}{takes}, {default}" for flag in (*option.opts, *option.secondary_opts))
        hint = get_type_hints(inspect.unwrap(command.callback))[option.name]
        choices = [choice for kind in (hint, *get_args(hint)) if isinstance(kind, EnumType) for choice in kind]
        yield from (f"{path} {option.opts[0]} {choice}" for choice in choices)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command_line(f"{path} {name}", subcommand)


def lines(inherited=False):
    """With `inherited`, all that is true; without, just enough to imply it."""
    return sorted({*_python(inherited), *_command_line("$ covary", typer.main.get_command(app))})


def _parameters(text):
    """The positional parameters in order, the keyword-only ones, and whether any more of each are taken."""
    found = ast.parse(f"def f({text}: pass").body[0].args
    ordered = [*found.posonlyargs, *found.args]
    defaults = [*[None] * (len(ordered) - len(found.defaults)), *found.defaults, *found.kw_defaults]
    pairs = zip([*ordered, *found.kwonlyargs], defaults, strict=True)
    every = [(p.arg, default and ast.unparse(default), p in found.posonlyargs) for p, default in pairs]
    return every[: len(ordered)], every[len(ordered) :], bool(found.vararg), bool(found.kwarg)


def _extends(old, new):
    ordered, named, more, more_named = _parameters(old)
    now_ordered, now_named, now_more, now_more_named = _parameters(new)
    others = {*now_ordered[len(ordered) :], *now_named}
    return (
        (now_ordered if more else now_ordered[: len(ordered)]) == ordered
        and others >= set(named)
        and all(default for _, default, _ in others - set(named))
        and now_more >= more
        and now_more_named >= more_named
    )


def broken(recorded, current):
    """The recorded lines that are no longer true. A signature may gain optional parameters."""
    signatures = dict(line.split("(", 1) for line in current if "(" in line)
    changed = [(line, *line.partition("(")[::2]) for line in sorted(set(recorded) - set(current))]
    return [line for line, name, old in changed if not (old and name in signatures and _extends(old, signatures[name]))]


if __name__ == "__main__":
    RECORD.write_text("\n".join(lines()) + "\n")
