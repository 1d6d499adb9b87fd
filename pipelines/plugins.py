"""Users' classes, which a recipe names as `module:Class`."""

import inspect
import pkgutil
import re
from pathlib import Path

from plumeforge.cluster.cache.hashing import hash_file
from plumeforge.errors import InputError

PLUGIN_PATTERN = r"[^\W\d][\w.]*:[^\W\d]\w*"


def is_plugin_name(name: str) -> bool:
    """Return whether `name` has the form `module:Class`."""
    return re.fullmatch(PLUGIN_PATTERN, name) is not None


def import_plugin[T](name: str, base_class: type[T]) -> type[T]:
    """Import the class `name`, or raise InputError if it is missing or is no subclass of `base_class`."""
    try:
        plugin = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"{name}: can't be imported ({error}); install its module or add it to PYTHONPATH") from error
    if not (isinstance(plugin, type) and issubclass(plugin, base_class)):
        raise InputError(f"{name}: is not a subclass of {base_class.__module__}.{base_class.__name__}")
    return plugin


def hash_plugin(name: str, base_class: type) -> str:
    """Return the digest of the file that defines the class `name`, so that editing it reruns its stages."""
    return hash_file(Path(inspect.getfile(import_plugin(name, base_class))))
