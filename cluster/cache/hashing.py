"""Hashes of JSON values, of files, and of the Plumeforge code that a module imports."""

import ast
import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, override

import plumeforge

HASH_LENGTH = 20
"""Hexadecimal digits, so 80 bits."""

NUMERICAL_LIBRARIES = frozenset({"torch", "timm", "ultralytics"})
"""A new release of one of these can change a stage's output."""
REQUIREMENTS_FILE = "requirements.txt"
"""A module that names this file beside it runs those packages, as Blender's does, in another environment."""

_IMPORT_ROOT = Path(plumeforge.__file__).parent.parent


def hash_value(value: Any) -> str:
    """Return a truncated SHA-256 digest of a JSON-serialisable value. The order of keys doesn't affect it."""
    return hash_bytes(json.dumps(value, sort_keys=True).encode())


def hash_bytes(data: bytes) -> str:
    """Return a truncated SHA-256 digest of `data`."""
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file. It is cached by modification time, since every sweep trial needs it."""
    return _hash_file_version(path, path.stat().st_mtime_ns)


@cache
def _hash_file_version(path: Path, modified_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def hash_module_code(module_name: str) -> str:
    """Hash a Plumeforge module, those that it imports transitively, and the versions of their numerical libraries.

    Comments, docstrings and layout are ignored.
    """
    hashes_by_module: dict[str, str] = {}
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        if name not in hashes_by_module and (source_path := _find_source_file(name)):
            module = _parse_module(source_path)
            hashes_by_module[name] = module.code_hash
            pending_names.extend(module.referenced_names)
    return hash_value(hashes_by_module)


class _ParsedModule(NamedTuple):
    code_hash: str
    referenced_names: frozenset[str]
    """Dotted names under `plumeforge` that may be modules."""


class _DocstringRemover(ast.NodeTransformer):
    """Removes every statement that is only a string, which covers attribute docstrings too."""

    @override
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        is_docstring = isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
        return None if is_docstring else node


def _find_source_file(module_name: str) -> Path | None:
    base_path = _IMPORT_ROOT.joinpath(*module_name.split("."))
    candidates = (base_path.with_suffix(".py"), base_path / "__init__.py")
    return next((path for path in candidates if path.is_file()), None)


@cache
def _parse_module(source_path: Path) -> _ParsedModule:
    tree = _DocstringRemover().visit(ast.parse(source_path.read_bytes()))
    names: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=str(module_name), names=aliases):
                names.add(module_name)
                names.update(f"{module_name}.{alias.name}" for alias in aliases)
            case ast.Constant(value=str(text)):
                names.add(text)  # A module that runs as a child process is named by a string.
    referenced_names = frozenset(name for name in names if name.startswith("plumeforge."))
    libraries = NUMERICAL_LIBRARIES.intersection(name.partition(".")[0] for name in names)
    versions = {library: _get_release(library) for library in libraries}
    if REQUIREMENTS_FILE in names and source_path.with_name(REQUIREMENTS_FILE).is_file():
        versions[REQUIREMENTS_FILE] = hash_file(source_path.with_name(REQUIREMENTS_FILE))
    return _ParsedModule(hash_value([ast.dump(tree), versions]), referenced_names)


@cache
def _get_release(library: str) -> str:
    """Return the version of `library` without its build, such as `+cpu`, in which a cluster's nodes may differ."""
    return version(library).partition("+")[0]
