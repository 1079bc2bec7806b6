"""Turns a failed import of an integration's library into an error that names the extra."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:  # Also that of a version which is too old to have a name.
        remedy = f"install Pinfold as pinfold[{extra}]; in its source directory: pip install '.[{extra}]'"
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        raise kind(f"the '{extra}' extra is missing ({error}): {remedy}", name=error.name) from error
