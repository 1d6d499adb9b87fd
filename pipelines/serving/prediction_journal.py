"""The results that `predict` has so far, from which an interrupted command resumes."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from plumeforge.errors import InputError

HEADER_PREFIX = b'{"plumeforge_journal": '

type Candidates = np.ndarray | str
"""An image's (N, 5) candidates, or the reason why it cannot be read."""


class PredictionJournal:
    """JSON lines at `path`: a header with `key`, which identifies the model and the images, then one per image."""

    def __init__(self, path: Path, key: str):
        self._path = path
        self._header = HEADER_PREFIX + json.dumps(key).encode() + b"}\n"
        self.results: dict[int, Candidates] = {}
        self._valid_byte_count = 0
        with suppress(FileNotFoundError), path.open("rb") as file:
            header = file.readline(len(self._header))
            if header and not header.startswith(HEADER_PREFIX):
                raise InputError(f"{path}: is not a file of `predict`, so it won't be overwritten")
            if header == self._header:
                self._valid_byte_count = len(header)
                for line in file:
                    if line.endswith(b"\n"):  # A killed process can leave its last line incomplete.
                        index, result = json.loads(line)
                        self.results[index] = result if isinstance(result, str) else np.reshape(result, (-1, 5))
                        self._valid_byte_count += len(line)

    @contextmanager
    def open_for_appending(self) -> Iterator[Callable[[int, Candidates], None]]:
        """Yield a function that records the result of the image at an index."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            file.truncate(self._valid_byte_count)
            if not self._valid_byte_count:
                file.write(self._header)

            def record_result(index: int, result: Candidates) -> None:
                self.results[index] = result
                file.write(json.dumps([index, result if isinstance(result, str) else result.tolist()]).encode() + b"\n")

            yield record_result

    def delete_file(self) -> None:
        """Delete the file, once the output is complete."""
        self._path.unlink()
