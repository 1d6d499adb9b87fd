"""Temporary environment variables, for the Ray options that have no parameter."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` inside the block. On exit, restore the whole environment, because Ray adds variables too."""
    original_variables = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_variables.keys():
            del os.environ[name]
        os.environ.update(original_variables)
