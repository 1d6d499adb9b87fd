"""`trials.json`: the record of every trial, from which a sweep resumes."""

from typing import Literal, NotRequired, TypedDict

from plumeforge.cluster.storage import StoragePath, check_format_version
from plumeforge.tune.spaces import TrialValues

TRIALS_FILE = "trials.json"
TRIALS_FORMAT = 1

TrialStatus = Literal["running", "finished", "stopped", "failed"]
"""A "stopped" trial was ended early by ASHA."""


class TrialRecord(TypedDict):
    """One trial, as `trials.json` and `results.json` store it."""

    number: int
    values: TrialValues
    status: TrialStatus
    val: NotRequired[dict[str, float | None]]
    """A finished trial's metrics on the val split."""
    objective: NotRequired[float]
    """A finished trial's objective, or a stopped trial's last validation AUC."""
    rungs: NotRequired[list[float]]
    """The validation AUCs that ASHA saw."""
    error: NotRequired[str]
    """A failed trial's error message."""


class _TrialsFile(TypedDict):
    format: int
    sweeps: dict[str, list[TrialRecord]]


class TrialStore:
    """The records of the sweep `sweep_key` in the file at `path`. Other sweeps' records are preserved."""

    def __init__(self, path: StoragePath, sweep_key: str):
        self._path = path
        self._contents: _TrialsFile = path.read_json() if path.exists() else {"format": TRIALS_FORMAT, "sweeps": {}}
        check_format_version(self._contents["format"], TRIALS_FORMAT, path)
        self.records = self._contents["sweeps"].setdefault(sweep_key, [])

    def save_record(self, record: TrialRecord) -> None:
        """Replace the record that has the same number, or append the next one, and write the file."""
        if record["number"] < len(self.records):
            self.records[record["number"]] = record
        else:
            self.records.append(record)
        self._path.write_json(self._contents)
