"""Imports of optional packages."""

import importlib
from types import ModuleType

from dagster_pipeline.errors import MissingExtra


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of Tokenloom's extras installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"This needs {module}, which cannot be imported ({error}). "
            f"Install Tokenloom's '{extra}' extra: in its checkout, run pip install '.[{extra}]'."
        ) from error
