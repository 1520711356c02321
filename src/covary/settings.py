"""Settings, used as ``with`` blocks. Each belongs to the thread or task that entered it.

Every GPyTorch setting is accepted. Those without a description have no effect: there, they trade accuracy for speed or
make tracing work.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch

if TYPE_CHECKING:  # at run time, covary.compat.finder adds these
    from covary.compat.settings import *  # noqa: F403

# The open blocks, innermost last. Holding them here and not on the instance lets threads share an instance.
_blocks: ContextVar[tuple["Setting", ...]] = ContextVar("covary.settings", default=())
# Defaults that were changed for the whole process. The mapping is replaced, never edited, so a snapshot can share it.
_Defaults = Mapping[type["Setting"], Any]
_process_defaults: _Defaults = {}  # replaced, never changed, so that snapshots can share it
_restored_defaults: ContextVar[_Defaults] = ContextVar("covary.settings.defaults")


class Snapshot(NamedTuple):
    """The settings in force at one moment. Internal, like `snapshot` and `restored`."""

    blocks: tuple["Setting", ...]
    defaults: _Defaults


def _open_blocks() -> tuple["Setting", ...]:
    """This thread's blocks. Autograd's thread for a GPU also has those of the thread that called ``backward``."""
    in_backward = torch._C._current_graph_task_id() >= 0 and torch._C._is_key_in_tls("context")
    if not in_backward or _restored_defaults.get(None) is not None:
        return _blocks.get()
    caller = torch._C._get_obj_in_tls("context")
    inherited = () if caller is None else caller.get(_blocks, ())
    return (*inherited, *_blocks.get())


def snapshot() -> Snapshot:
    """The settings in force, for work that runs later or on another thread, such as a backward pass."""
    return Snapshot(_open_blocks(), _restored_defaults.get(_process_defaults))


@contextmanager
def restored(saved: Snapshot) -> Iterator[None]:
    """Replace this thread's settings by `saved` inside the block."""
    blocks, defaults = _blocks.set(saved.blocks), _restored_defaults.set(saved.defaults)
    try:
        yield
    finally:
        _blocks.reset(blocks)
        _restored_defaults.reset(defaults)


def _set_default(setting: type["Setting"], value: Any) -> None:
    global _process_defaults
    _process_defaults = {**_process_defaults, setting: value}


def _current(setting: type["Setting"]) -> Any:
    for block in reversed(_open_blocks()):
        if type(block) is setting:
            return block._value
    return _restored_defaults.get(_process_defaults).get(setting, setting._default)


# All that torch.compiler.assume_constant_result does, besides taking two seconds to import the compiler.
_current._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Setting:
    _default: ClassVar[Any]

    def __init__(self, value: Any) -> None:
        self._value = value

    def __init_subclass__(cls, default: Any = None) -> None:
        cls._default = default

    @classmethod
    def is_default(cls) -> bool:
        return not any(type(block) is cls for block in _open_blocks())

    def __enter__(self) -> Self:
        _blocks.set((*_blocks.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        blocks = _blocks.get()
        last = max((i for i, block in enumerate(blocks) if block is self), default=len(blocks))
        _blocks.set(blocks[:last] + blocks[last + 1 :])


class ValueSetting(Setting):
    @classmethod
    def value(cls) -> Any:
        return _current(cls)

    @classmethod
    def _set_value(cls, value: Any) -> None:
        """Change the default for the whole process."""
        _set_default(cls, value)


class FlagSetting(Setting):
    def __init__(self, state: bool = True) -> None:
        super().__init__(state)

    @classmethod
    def on(cls) -> bool:
        return bool(_current(cls))

    @classmethod
    def off(cls) -> bool:
        return not cls.on()

    @classmethod
    def _set_state(cls, state: bool) -> None:
        """Change the default for the whole process."""
        _set_default(cls, state)


class DtypeSetting(Setting):
    """One value each for float32, float64 and half precision. None stands for a value that nobody has set."""

    _nominal: ClassVar[tuple[float, float, float]]

    def __init__(
        self, float_value: float | None = None, double_value: float | None = None, half_value: float | None = None
    ) -> None:
        given = float_value, double_value, half_value
        super().__init__(
            tuple(old if new is None else new for old, new in zip(_current(type(self)), given, strict=True))
        )

    def __init_subclass__(cls, default: Any = None) -> None:
        super().__init_subclass__(default=(None, None, None))
        cls._nominal = default

    @classmethod
    def value(cls, dtype: torch.dtype | torch.Tensor) -> float:
        dtype = dtype.dtype if isinstance(dtype, torch.Tensor) else dtype
        given = explicit(cls, dtype)
        return _for_dtype(cls._nominal, dtype) if given is None else given

    @classmethod
    def _set_value(cls, float_value: float | None, double_value: float | None, half_value: float | None) -> None:
        """Change the defaults for the whole process."""
        _set_default(cls, cls(float_value, double_value, half_value)._value)


def _for_dtype(values: tuple[Any, Any, Any], dtype: torch.dtype) -> Any:
    return values[1 if dtype == torch.float64 else 0 if dtype == torch.float32 else 2]


def explicit(setting: type[DtypeSetting], dtype: torch.dtype) -> float | None:
    """The floor or jitter that the user set, if any. It is absolute, whereas a default follows the model's scale."""
    return _for_dtype(_current(setting), dtype)


class available_memory(ValueSetting, default=None):
    """The bytes that dense work may take before it is refused. By default, what the system has left."""


class cholesky_jitter(DtypeSetting, default=(1e-6, 1e-8, 1e-3)):
    """The first amount added to a diagonal after a factorisation fails.

    The default is relative to the size of that diagonal. A value that you set is absolute.
    """


class cholesky_max_tries(ValueSetting, default=3):
    """How many amounts of jitter are tried, each ten times the last."""


class debug(FlagSetting, default=True):
    """Refuse to call an exact GP in training mode on anything but its training inputs."""


class sgpr_diagonal_correction(FlagSetting, default=True):
    """In eval mode, give each point the variance that an InducingPointKernel's base kernel gives it."""


class min_fixed_noise(DtypeSetting, default=(1e-4, 1e-6, 1e-3)):
    """The floor under known noise variances.

    The default is relative to the prior variance. A value that you set is absolute.
    """


class min_variance(DtypeSetting, default=(1e-6, 1e-10, 1e-3)):
    """The floor under a predicted variance.

    The default is relative to the prior variance at the same point. A value that you set is absolute, and applies to
    the ``variance`` of every distribution.
    """


class num_gauss_hermite_locs(ValueSetting, default=20):
    """How many quadrature nodes a likelihood built inside the block integrates over."""


class num_likelihood_samples(ValueSetting, default=10):
    """How many function samples a likelihood without closed forms draws."""


class observation_nan_policy(ValueSetting, default="ignore"):
    """What a NaN target means: an error (``"ignore"``), or a missing observation (``"mask"`` or ``"fill"``)."""

    def __init__(self, value: str) -> None:
        if value not in ("ignore", "mask", "fill"):
            raise ValueError(f'observation_nan_policy must be "ignore", "mask" or "fill", not {value!r}.')
        super().__init__(value)


class prior_mode(FlagSetting, default=False):
    """Make a model in eval mode return its prior."""


class skip_posterior_variances(FlagSetting, default=False):
    """Give predictions a zero covariance. Rarely needed: a variance is only computed when it is read."""


class variational_cholesky_jitter(DtypeSetting, default=(1e-4, 1e-6, 1e-3)):
    """What a variational strategy without a ``jitter_val`` adds to the diagonal of its prior.

    For small targets, `fit` scales the default down and gives the strategy that value.
    """


class _show_progress(FlagSetting, default=True):
    """Let a solver show its own progress on a terminal."""


class _projects_in_float64(FlagSetting, default=False):
    """Make a float32 strategy with inducing points compute q(f) in float64, and round the result."""


class _jitter_log(ValueSetting):
    """A set that takes amounts of jitter in place of warnings. Unlike a warning filter, it belongs to one thread."""


__all__ = [
    name
    for name, value in globals().items()
    if name.islower() and name[0] != "_" and isinstance(value, type) and issubclass(value, Setting)
]
