"""Settings, used as ``with`` blocks. Each belongs to the thread or task that entered it.

Every GPyTorch setting is accepted. Those that trade accuracy for speed there, or make tracing work, have no effect.

Examples:
    >>> from covary import settings
    >>> with settings.cholesky_max_tries(5):
    ...     settings.cholesky_max_tries.value()
    5
    >>> settings.cholesky_max_tries.value()
    3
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
    """The value of the innermost open block of a setting, or else its default."""
    for block in reversed(_open_blocks()):
        if type(block) is setting:
            return block._value
    return _restored_defaults.get(_process_defaults).get(setting, setting._default)


# All that torch.compiler.assume_constant_result does, besides taking two seconds to import the compiler.
_current._dynamo_marked_constant = True  # type: ignore[attr-defined]


_DTYPE_FIELDS = "_global_float_value", "_global_double_value", "_global_half_value"


class _ProcessWide(type):
    """The class attributes in which GPyTorch keeps a setting. Libraries read and assign them."""

    def __getattr__(cls: Any, name: str) -> Any:
        if name in _DTYPE_FIELDS and issubclass(cls, DtypeSetting):
            return cls.value((torch.float32, torch.float64, torch.float16)[_DTYPE_FIELDS.index(name)])
        if name in ("_global_value", "_state"):
            return _current(cls)
        raise AttributeError(f"The setting {cls.__name__} has no attribute {name!r}.")

    def __setattr__(cls: Any, name: str, value: Any) -> None:
        if name in _DTYPE_FIELDS:
            cls._set_value(*(value if field == name else None for field in _DTYPE_FIELDS))
        elif name in ("_global_value", "_state"):
            _set_default(cls, cls._default if value is None else value)
        else:
            super().__setattr__(name, value)


class Setting(metaclass=_ProcessWide):
    """The base of all settings. A subclass is one setting, and an instance is a ``with`` block that sets it."""

    _default: ClassVar[Any]

    def __init__(self, value: Any) -> None:
        self._value = value

    def __init_subclass__(cls, default: Any = None) -> None:
        own = vars(cls)  # a setting written for GPyTorch has its default in its body
        cls._default = own.get("_default", own.get("_global_value", default))

    @classmethod
    def is_default(cls) -> bool:
        """Whether no block of this setting is open."""
        return not any(type(block) is cls for block in _open_blocks())

    def __enter__(self) -> Self:
        _blocks.set((*_blocks.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        blocks = _blocks.get()
        last = max((i for i, block in enumerate(blocks) if block is self), default=len(blocks))
        _blocks.set(blocks[:last] + blocks[last + 1 :])


class ValueSetting(Setting):
    """A setting that may hold any value."""

    @classmethod
    def value(cls) -> Any:
        """The value in force."""
        return _current(cls)

    @classmethod
    def _set_value(cls, value: Any) -> None:
        """Change the default for the whole process."""
        _set_default(cls, value)


class FlagSetting(Setting):
    """A setting that is on or off."""

    def __init__(self, state: bool = True) -> None:
        super().__init__(state)

    @classmethod
    def on(cls) -> bool:
        """Whether the setting is on."""
        return bool(_current(cls))

    @classmethod
    def off(cls) -> bool:
        """Whether the setting is off."""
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
        """The value in force for a dtype, or for a tensor's."""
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
    """The memory that a dense computation may take. One that needs more raises `OutOfMemoryError` before it starts.

    Args:
        value: A number of bytes. By default, what the system has left.
    """


class cholesky_jitter(DtypeSetting, default=(1e-6, 1e-8, 1e-3)):
    """The first amount added to a diagonal after a Cholesky factorization fails.

    The default is relative to the size of that diagonal. A value that you set is absolute.

    Args:
        float_value: The value for float32.
        double_value: The value for float64.
        half_value: The value for half precision. Any that is None stays as it is.
    """


class cholesky_max_tries(ValueSetting, default=3):
    """How many amounts of jitter are tried, each ten times the last, before `NotPSDError` is raised.

    Args:
        value: The number of tries.
    """


class debug(FlagSetting, default=True):
    """Refuse to call an exact GP in training mode on anything but its training inputs.

    Args:
        state: Whether it is on.
    """


class sgpr_diagonal_correction(FlagSetting, default=True):
    """In eval mode, give each point the variance that an `InducingPointKernel`'s base kernel gives it.

    That adds ``diag(K - Q)`` to the low-rank matrix ``Q = Kxz Kzz^-1 Kzx``.

    Args:
        state: Whether it is on.
    """


class min_fixed_noise(DtypeSetting, default=(1e-4, 1e-6, 1e-3)):
    """The lower bound on known noise variances.

    The default is relative to the prior variance. A value that you set is absolute.

    Args:
        float_value: The value for float32.
        double_value: The value for float64.
        half_value: The value for half precision. Any that is None stays as it is.
    """


class min_variance(DtypeSetting, default=(1e-6, 1e-10, 1e-3)):
    """The lower bound on a predicted variance.

    By default it is a share of the prior variance at the same point: 1e-6 in float32, and 1e-13 in float64. A value
    that you set is absolute, and applies to the ``variance`` of every distribution.

    Args:
        float_value: The value for float32.
        double_value: The value for float64.
        half_value: The value for half precision. Any that is None stays as it is.
    """


class num_gauss_hermite_locs(ValueSetting, default=20):
    """How many Gauss-Hermite nodes a likelihood built inside the block integrates over.

    Args:
        value: The number of nodes.
    """


class num_likelihood_samples(ValueSetting, default=10):
    """How many function samples a likelihood without closed forms draws.

    Args:
        value: The number of samples.
    """


class observation_nan_policy(ValueSetting, default="ignore"):
    """What a NaN target means.

    Args:
        value: ``"ignore"`` for an error, and ``"mask"`` or ``"fill"`` for a missing observation.
    """

    def __init__(self, value: str) -> None:
        if value not in ("ignore", "mask", "fill"):
            raise ValueError(f'observation_nan_policy must be "ignore", "mask" or "fill", not {value!r}.')
        super().__init__(value)


class prior_mode(FlagSetting, default=False):
    """Make a model in eval mode return its prior.

    Args:
        state: Whether it is on.
    """


class skip_posterior_variances(FlagSetting, default=False):
    """Give predictions a zero covariance. Rarely needed: a variance is only computed when it is read.

    Args:
        state: Whether it is on.
    """


class variational_cholesky_jitter(DtypeSetting, default=(1e-4, 1e-6, 1e-3)):
    """What a variational strategy without a ``jitter_val`` adds to the diagonal of its prior covariance.

    For small targets, `fit` scales the default down and gives the strategy that value.

    Args:
        float_value: The value for float32.
        double_value: The value for float64.
        half_value: The value for half precision. Any that is None stays as it is.
    """


__all__ = [
    name
    for name, value in globals().items()
    if name.islower() and name[0] != "_" and isinstance(value, type) and issubclass(value, Setting)
]
