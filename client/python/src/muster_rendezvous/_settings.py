"""Where the admin address is and how to be let in, from arguments and the environment."""

from __future__ import annotations

import contextlib
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ._errors import MusterError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 29501


def variable(name: str) -> str | None:
    """An empty variable counts as unset, as it does for the server."""
    return os.environ.get(name) or None


def number_variable(name: str) -> int | None:
    text = variable(name)
    try:
        return None if text is None else int(text)
    except ValueError:
        raise MusterError(f"{name} must be a whole number, not {text!r}") from None


@contextlib.contextmanager
def environment(**variables: str | None) -> Iterator[None]:
    """Sets variables for a while. `None` unsets."""

    def apply(changes: dict[str, str | None]) -> None:
        for name, text in changes.items():
            if text is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = text

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)


Server = tuple[str, int]


@dataclass
class Servers:
    """One server, or several of one pool."""

    listed: list[Server]
    # The last that gave an answer, so that a dead one is waited for only once.
    current: Server

    def in_turn(self) -> list[Server]:
        first = self.listed.index(self.current)
        return self.listed[first:] + self.listed[:first]


@dataclass(frozen=True)
class Settings:
    servers: Servers
    tls: ssl.SSLContext | None
    tenant: str | None
    token: str | None = field(repr=False)

    @classmethod
    def load(cls, address: str | None) -> Settings:
        configured = (variable("MUSTER_SERVER") or DEFAULT_HOST).strip()
        scheme, servers = _parse_addresses(address or configured)
        authority = variable("MUSTER_CA")
        # The authority may be there only for a relay's link.
        if not scheme and configured.lower() == f"http://{address}".lower():
            scheme = "http"
        if not scheme and (authority or "https://" in configured.lower()):
            scheme = "https"
        tls = _tls_context(authority) if scheme == "https" else None
        return cls(Servers(servers, servers[0]), tls, variable("MUSTER_TENANT"), _token())

    @property
    def url(self) -> str:
        """Every server, as MUSTER_SERVER takes them."""
        return ",".join(map(self.url_of, self.servers.listed))

    def url_of(self, server: Server) -> str:
        host, port = server
        host = f"[{host}]" if ":" in host else host
        return f"{'https' if self.tls else 'http'}://{host}:{port}"


def _parse_addresses(text: str) -> tuple[str, list[Server]]:
    """A scheme holds for the whole list, so that no fail-over sends a token in the clear."""
    # A token before an @ may have commas of its own, and must not be shown in pieces.
    parsed = [_parse_address(part) for part in ([text] if "@" in text else text.split(","))]
    schemes = {scheme for scheme, _, _ in parsed if scheme}
    if len(schemes) > 1:
        raise MusterError(f"{text!r} mixes http:// and https://")
    return "".join(schemes), [(host, port) for _, host, port in parsed]


def _parse_address(text: str) -> tuple[str, str, int]:
    text = text.strip()
    # What comes before an @ may be a token.
    shown = re.sub(r"(?s).*@", "...@", text)
    mistake = MusterError(
        f"{shown!r} is not an admin address: write HOST:PORT, [IPV6]:PORT or https://HOST:PORT"
    )
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        host, port = url.hostname or "", url.port
        host.encode("idna")
    except ValueError:
        raise mistake from None
    extras = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
    if extras or port == 0 or url.scheme not in ("", "http", "https"):
        raise mistake
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise mistake
    return url.scheme, host, port or DEFAULT_PORT


def _tls_context(authority: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise MusterError(f"MUSTER_CA must name a PEM certificate: {authority}: {error}") from None


def _token() -> str | None:
    source, token = "MUSTER_TOKEN", variable("MUSTER_TOKEN")
    if token is None:
        path = variable("MUSTER_TOKEN_FILE")
        if path is None:
            return None
        source = f"MUSTER_TOKEN_FILE ({path})"
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise MusterError(f"cannot read {source}: {error.strerror}") from None
        # The server takes the same file in these encodings.
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        token = content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    token = token.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise MusterError(f"{source} must hold one word of visible ASCII")
    return token
