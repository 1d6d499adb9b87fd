import pytest

from plumeforge.cluster.cache import hashing

SOURCE = "def f():\n    return 1\nx = 1"


@pytest.fixture
def hash_modules(tmp_path_factory, monkeypatch):
    """A function that writes a package from `{relative path: source}` and hashes its module `stage`."""

    def write_and_hash(sources):
        root = tmp_path_factory.mktemp("package")
        for name, source in sources.items():
            path = root / "plumeforge" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        monkeypatch.setattr(hashing, "_IMPORT_ROOT", root)
        return hashing.hash_module_code.__wrapped__("plumeforge.stage")

    return write_and_hash


def test_code_hash_ignores_comments_docstrings_and_layout(hash_modules):
    documented = '"""Module."""\ndef f():\n    """Function."""\n    return (1)  # Comment.\n\nx = 1\n"""Attribute."""'
    assert hash_modules({"stage.py": SOURCE}) == hash_modules({"stage.py": documented})


def test_code_hash_depends_on_string_values(hash_modules):
    assert hash_modules({"stage.py": "x = 'a'"}) != hash_modules({"stage.py": "x = 'b'"})


@pytest.mark.parametrize("dependency_path", ["dependency.py", "dependency/__init__.py"])
@pytest.mark.parametrize(
    "stage_source",
    [
        "def run():\n    from plumeforge.dependency import x",
        "from plumeforge import dependency",
        "import plumeforge.dependency",
        "start_module_process('plumeforge.dependency')",
    ],
)
def test_code_hash_depends_on_imported_modules_only(hash_modules, stage_source, dependency_path):
    sources = {"stage.py": stage_source, dependency_path: "x = 1", "unused.py": "x = 1"}
    assert hash_modules(sources | {dependency_path: "x = 2"}) != hash_modules(sources)
    assert hash_modules(sources | {"unused.py": "x = 2"}) == hash_modules(sources)


def test_code_hash_depends_on_the_versions_of_numerical_libraries(hash_modules, monkeypatch):
    sources = [{"stage.py": "import torch.nn"}, {"stage.py": "import json"}]
    original_hashes = list(map(hash_modules, sources))
    monkeypatch.setattr(hashing, "_get_release", lambda library: "99")
    assert [hash_modules(source) == original for source, original in zip(sources, original_hashes, strict=True)] == [
        False,
        True,
    ]


def test_code_hash_depends_on_the_requirements_of_another_environment(hash_modules):
    sources = {"stage.py": "path = directory / 'requirements.txt'", "requirements.txt": "bpy==5.3"}
    assert hash_modules(sources | {"requirements.txt": "bpy==5.4"}) != hash_modules(sources)
