"""GPyTorch's module paths, which people import from, served without dictating our own files."""

import sys
from types import ModuleType


def alias_modules(package: str, names: str) -> None:
    """Make ``package.name`` importable for each of the space-separated names, as a view of the package."""
    home = sys.modules[package]
    for name in names.split():
        alias = ModuleType(f"{package}.{name}", home.__doc__)
        vars(alias).update({public: getattr(home, public) for public in home.__all__})
        sys.modules[alias.__name__] = alias
        setattr(home, name, alias)
