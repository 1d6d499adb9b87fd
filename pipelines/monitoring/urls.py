"""URLs of cameras and webhooks, any part of which but the host may be a secret."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from plumeforge.errors import InputError

# What follows the `@` that ends the credentials: a host that cannot be mistaken for a file name or an e-mail address.
_HOST_AFTER_CREDENTIALS = re.compile(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+([/?]|$)|/)|\d+(\.\d+){3}$")
_HOST_AND_PORT = re.compile(r"([^:\[\]]+|\[[\da-fA-F:]+\])(:\d*)?")
MIN_REDACTED_LENGTH = 3


@dataclass(frozen=True)
class SecretUrl:
    """A URL whose `repr` shows only the scheme and the host."""

    scheme: str
    host: str
    """With the port, if the URL states one."""
    target: str = field(repr=False)
    """The path and the query."""
    username: str | None = field(default=None, repr=False)
    password: str = field(default="", repr=False)

    def format_without_credentials(self) -> str:
        return f"{self.scheme}://{self.host}{self.target}"

    def format_with_credentials(self) -> str:
        if self.username is None:
            return self.format_without_credentials()
        credentials = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}"
        return f"{self.scheme}://{credentials}@{self.host}{self.target}"

    def redact_secrets(self, text: str) -> str:
        """Return `text`, such as a library's error message, without the URL's path, query and password."""
        for secret in (self.target, self.password):
            if len(secret) >= MIN_REDACTED_LENGTH:
                for spelling in (secret, quote(secret, safe=""), quote(secret, safe="/?&=%")):
                    text = text.replace(spelling, "***")
        return text


def parse_url(text: str, schemes: tuple[str, ...], parameter: str) -> SecretUrl:
    """Parse a URL whose password may hold unescaped `/`, `?`, `#` or `@`.

    Raise InputError that names `parameter`, and no part of `text`, if it is invalid or has none of `schemes`.
    """
    scheme, separator, remainder = text.strip().partition("://")
    if not separator or scheme.lower() not in schemes:
        raise InputError(
            f"{parameter} must be a URL that starts with {'://, '.join(schemes[:-1])}:// or {schemes[-1]}://"
        )
    credentials, location = _split_credentials(remainder)
    try:
        parts = urlsplit(f"//{location}")
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{parameter} has an invalid host or port")
    username, _, password = credentials.partition(":")
    return SecretUrl(
        scheme=scheme.lower(),
        host=parts.netloc,
        target=location.removeprefix(parts.netloc).replace("#", "%23"),  # It is in a password, not a fragment.
        username=unquote(username) if credentials else None,
        password=unquote(password),
    )


def _split_credentials(remainder: str) -> tuple[str, str]:
    """Split the text after `://` into the credentials, which may be empty, and the rest."""
    authority = re.split(r"[/?#]", remainder, maxsplit=1)[0]
    standard_credentials, _, standard_host = authority.rpartition("@")
    credentials, separator, location = remainder.rpartition("@")
    is_standard_invalid = not _HOST_AND_PORT.fullmatch(standard_host)
    is_host_after_at_sign = ":" in authority and _HOST_AFTER_CREDENTIALS.match(location)
    if separator and (is_standard_invalid or is_host_after_at_sign):
        return credentials, location
    return standard_credentials, standard_host + remainder.removeprefix(authority)
