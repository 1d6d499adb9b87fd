"""The `decks` command. FDS is in no package registry, so a script that copies real output stands in for it."""

import os
import resource

import pytest

from plumeforge import ProcessingError
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.pipelines.commands.decks import write_decks
from plumeforge.pipelines.recipes.simulation import DeckSettings
from plumeforge.pipelines.simulation.fds.cases import FdsCase, find_cases
from plumeforge.pipelines.simulation.fds.runner import run_fds_case
from tests.support import ROOT, run_command

COPY_OUTPUT = f'cp "{ROOT}"/tests/fixtures/stretched/*.s* .'
SUCCESS = "STOP: FDS completed successfully (CHID: case)"
INSTABILITY = "ERROR(374): Numerical Instability - FDS stopped (CHID: case)"


@pytest.fixture
def install_fds(tmp_path, monkeypatch):
    def install_script(script):
        program = tmp_path / "fds"
        program.write_text(f'#!/bin/sh\ntest -f "$1" || exit 9\n{script}\n')
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    return install_script


def test_paper_preset_writes_nine_distinct_decks(tmp_path):
    stderr = run_command("decks", "--out", tmp_path, "preset=paper", PATH="").stderr
    decks = [path.read_text() for path in tmp_path.rglob("*.fds")]
    assert "run: fds" in stderr
    assert len(decks) == 9
    assert len({tuple(line for line in deck.splitlines() if "'flicker', T" in line) for deck in decks}) == 9
    for expected in (
        "XB=-10.1,9.9,-10.1,9.9,0,20",
        "EPUMO2=13100.0, SOOT_YIELD=0.15",
        "XB=-0.1,0.1,-0.1,0.1,0,0",
        "DT_SMOKE3D=1 ",
    ):
        assert all(expected in deck for deck in decks)
    assert [sum(f"SPEED={speed}," in deck for deck in decks) for speed in ("0.5", "1")] == [3, 3]


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        (f"{COPY_OUTPUT}; echo '{SUCCESS}' >&2", None),
        (f"{COPY_OUTPUT}; echo '{INSTABILITY}' >&2", INSTABILITY),
        (f"{COPY_OUTPUT}; echo '{INSTABILITY}' > case.out", INSTABILITY),
        (f"{COPY_OUTPUT}; echo 'STOP: Numerical Instability' >&2", "STOP: Numerical Instability"),
        (f"{COPY_OUTPUT}; echo 'STOP: FDS stopped by user' >&2", "STOP: FDS stopped by user"),
        (f"{COPY_OUTPUT}; printf '\\377' >&2; exit 3", "fds exited with status 3"),
        ("true", "fds wrote no SMOKE3D file"),
    ],
)
def test_run_fds_case_returns_files_only_on_success(install_fds, script, expected_error):
    install_fds(script)
    result = run_fds_case("case", "&TAIL /")
    assert result.error == expected_error
    assert ("stretched.smv" in result.files) == (expected_error is None)


def test_fds_runs_with_the_hard_stack_limit(install_fds):
    install_fds("ulimit -S -s; ulimit -H -s")
    original_limits = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (4 * 2**20, original_limits[1]))
    try:
        soft_limit, hard_limit = run_fds_case("case", "").log.split()
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, original_limits)
    assert soft_limit == hard_limit


def test_decks_keep_finished_cases_and_rerun_only_failed_ones(install_fds, tmp_path):
    output_directory = tmp_path / "out"
    arguments = ["decks", "--out", output_directory, "fds.decks.repeats=1", "fds.decks.winds_m_s=[0,1,2]"]
    install_fds(f"""{COPY_OUTPUT}; if [ "$1" = wind0_0.fds ]; then echo '{INSTABILITY}' >&2; fi""")
    stderr = run_command(*arguments, status=1).stderr
    assert "1 of 3 cases" in stderr and f"wind0_0: {INSTABILITY}" in stderr
    assert [path.parent.name for path in find_cases(output_directory)] == ["wind1_0", "wind2_0"]
    assert INSTABILITY in (output_directory / "wind0_0/failure.log").read_text()

    install_fds(f'test "$1" = wind0_0.fds && {COPY_OUTPUT}')
    run_command(*arguments)
    assert [len(FdsCase(path).times_s) for path in find_cases(output_directory)] == [16, 16, 16]
    assert not (output_directory / "wind0_0/failure.log").exists()


def test_decks_report_a_manual_run_that_became_unstable(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    settings = DeckSettings(winds_m_s=[0], repeats=1)
    case_directory = write_decks(settings, 0, ComputeSettings(), tmp_path) / "wind0_0"
    (case_directory / "wind0_0.smv").touch()
    (case_directory / "wind0_0.out").write_text(f"{INSTABILITY}\n")
    with pytest.raises(ProcessingError, match="Numerical Instability"):
        write_decks(settings, 0, ComputeSettings(), tmp_path)
