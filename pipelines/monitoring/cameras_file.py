"""The cameras file: its schema, secrets from the environment, and detection of changes.

Its values may be secrets, so no message quotes one.
"""

import os
import re
import ssl
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.monitoring.config import WEBHOOK_SCHEMES, SourceConfig, WatchConfig, parse_location
from plumeforge.pipelines.monitoring.urls import SecretUrl, parse_url
from plumeforge.pipelines.serving.alarm_pipeline import IgnoreRegion

_ENVIRONMENT_REFERENCE = re.compile(r"\$\{(\w+)\}")


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _expand_source_shorthand(value: Any) -> Any:
    return {"source": value or None} if isinstance(value, str) else value


def _normalize_fingerprint(value: Any) -> str:
    """Accept the output of `openssl x509 -fingerprint -sha256` as it is."""
    return str(value).rpartition("=")[2].replace(":", "").strip().lower()


StringList = Annotated[list[str], BeforeValidator(_wrap_in_list)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$"), BeforeValidator(_normalize_fingerprint)]


class CameraEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str | None = None
    username: str | None = None
    password: Annotated[str, Field(min_length=1)] | None = None
    every: Seconds | None = None
    dead_after: Seconds | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    ignore: list[tuple[float, float, float, float]] = []
    time_zone: str | None = None
    ca_file: str | None = None
    fingerprint: Fingerprint | None = None


class CamerasDocument(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cameras: dict[str, Annotated[CameraEntry, BeforeValidator(_expand_source_shorthand)]] = {}
    directories: StringList = []
    webhook: StringList = []
    notify: StringList = []


class _CamerasLoader(yaml.BaseLoader):
    """Reads every scalar as text, so that the password 0123 is not octal, and rejects a repeated key."""

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        def read_variable(reference: re.Match[str]) -> str:
            if not os.environ.get(reference[1]):
                problem = f"the environment variable {reference[1]} is not set"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
            return os.environ[reference[1]]

        if node.tag.startswith("!"):
            raise yaml.MarkedYAMLError(
                problem="a value that starts with ! must be quoted", problem_mark=node.start_mark
            )
        return _ENVIRONMENT_REFERENCE.sub(read_variable, str(super().construct_scalar(node)))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = []
        for key_node, _ in node.value:
            if key_node.value in keys:
                problem = f"the key {key_node.value!r} is repeated"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            keys.append(key_node.value)
        return super().construct_mapping(node, deep)


class CamerasFile:
    """A cameras file. `every_s` and `read_options` are the defaults of its sources."""

    def __init__(self, path: str | Path, every_s: float | None = None, read_options: ReadOptions | None = None):
        self.path = Path(path).expanduser().absolute()
        self._every_s = every_s
        self._read_options = read_options or ReadOptions()
        self._loaded_signature = self._polled_signature = self._read_signature()

    def poll_for_change(self) -> bool:
        """Return True once for each change, when two calls in a row have seen the file in the same new state."""
        signature = self._read_signature()
        is_stable = signature == self._polled_signature
        self._polled_signature = signature
        if not is_stable or signature == self._loaded_signature:
            return False
        self._loaded_signature = signature
        return True

    def load_config(self) -> WatchConfig:
        """Read the file. Raise InputError, naming the file and the line or key, if it is invalid."""
        try:
            document = yaml.load(self.path.read_bytes(), _CamerasLoader)
            return self._build_config(CamerasDocument.model_validate(document or {}))
        except OSError as error:
            cause = str(error.strerror)
        except yaml.MarkedYAMLError as error:
            line_number = error.problem_mark.line + 1 if error.problem_mark else 1
            # The composer's message quotes an alias, which is how YAML reads a password that starts with `*`.
            problem = "undefined alias" if isinstance(error, yaml.composer.ComposerError) else error.problem
            cause = f"line {line_number}: {problem}"
        except yaml.YAMLError:
            cause = "not UTF-8 text"
        except ValidationError as error:
            details = error.errors()[0]
            cause = f"{'.'.join(map(str, details['loc'])) or 'top level'}: {details['msg']}"
        except InputError as error:
            cause = str(error)
        raise InputError(f"{self.path}: {cause}")

    def _read_signature(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _build_config(self, document: CamerasDocument) -> WatchConfig:
        config = WatchConfig(
            webhooks=[parse_url(url, WEBHOOK_SCHEMES, "webhook") for url in document.webhook],
            notify_urls=document.notify,
        )
        for directory in document.directories:
            source = parse_location(directory, "directories", self.path.parent)
            config.sources.append(replace(source, every_s=self._every_s, read_options=self._read_options))
        for name, entry in document.cameras.items():
            try:
                self._add_camera(config, name, entry)
            except InputError as error:
                raise InputError(f"cameras.{name}: {error}") from error
        return config

    def _add_camera(self, config: WatchConfig, name: str, entry: CameraEntry) -> None:
        config.ignore_regions += [IgnoreRegion(box, name) for box in entry.ignore]
        if entry.threshold is not None:
            config.thresholds[name] = entry.threshold
        if entry.dead_after is not None:
            config.dead_after_s[name] = entry.dead_after
        if entry.source is None:
            config.expected_cameras.append(name)
        else:
            config.sources.append(self._build_source(name, entry.source, entry))

    def _build_source(self, name: str, location_text: str, entry: CameraEntry) -> SourceConfig:
        source = parse_location(location_text, "source", self.path.parent)
        location = source.location
        scheme = None
        if isinstance(location, SecretUrl):
            scheme = location.scheme
            location = replace(
                location, username=entry.username or location.username, password=entry.password or location.password
            )
            if location.password and location.username is None:
                raise InputError("password requires username")
        if entry.fingerprint and scheme != "https":
            raise InputError("fingerprint requires an https:// source")
        if entry.ca_file and scheme not in ("https", "rtsps"):
            raise InputError("ca_file requires an https:// or rtsps:// source")
        return replace(
            source,
            name=name,
            is_named=True,
            location=location,
            every_s=entry.every or self._every_s,
            read_options=replace(self._read_options, time_zone=entry.time_zone or self._read_options.time_zone),
            ca_file=self._resolve_ca_file(entry.ca_file) if entry.ca_file else None,
            fingerprint=entry.fingerprint,
        )

    def _resolve_ca_file(self, text: str) -> Path:
        path = self.path.parent / Path(text).expanduser()
        try:
            ssl.create_default_context(cafile=path)
        except OSError as error:
            raise InputError(f"ca_file {path} is not a readable PEM certificate: {error.strerror}") from error
        return path
