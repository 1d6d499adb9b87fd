import subprocess

from plumeforge.cluster.subprocesses import start_module_process
from tests.support import ROOT


def read_child_import_paths(**options):
    child = start_module_process("site", stdout=subprocess.PIPE, **options)  # It prints `sys.path`.
    return child.communicate()[0].decode()


def test_package_is_prepended_to_the_inherited_pythonpath(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    import_paths = read_child_import_paths()
    assert import_paths.index(repr(str(ROOT))) < import_paths.index(repr(str(tmp_path)))


def test_variables_replace_the_pythonpath(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "inherited"))
    import_paths = read_child_import_paths(variables={"PYTHONPATH": str(tmp_path / "explicit")})
    assert str(tmp_path / "explicit") in import_paths
    assert str(tmp_path / "inherited") not in import_paths
