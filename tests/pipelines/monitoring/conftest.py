from contextlib import ExitStack

import pytest

from tests.onnx_model import write_onnx_model
from tests.pipelines.monitoring.harness import LocalServer, RunningWatch


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_onnx_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_server(exit_stack):
    """Return a function that starts a LocalServer, which stops after the test."""
    return lambda *arguments, **options: exit_stack.enter_context(LocalServer(*arguments, **options))


@pytest.fixture
def start_watch(model, tmp_path, exit_stack, monkeypatch):
    """Return a function that starts `watch` in this process, with `tmp_path / "out"`. It stops after the test."""
    monkeypatch.setattr("plumeforge.pipelines.monitoring.service.TICK_S", 0.02)
    monkeypatch.setattr("plumeforge.pipelines.monitoring.service.INTERRUPTED_DELIVERY_TIMEOUT_S", 0.1)
    return lambda *sources, **options: exit_stack.enter_context(
        RunningWatch(model, sources, tmp_path / "out", **options)
    )
