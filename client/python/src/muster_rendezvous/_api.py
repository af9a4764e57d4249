"""The job API over HTTP. `http.client` follows no redirect and uses no proxy."""

from __future__ import annotations

import dataclasses
import http.client
import json
import logging
import random
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from ._errors import MusterError, RefusedError, UnreachableError
from ._settings import Server, Settings

# Long enough to sit out a storm of launchers, or a server that is still starting.
PATIENCE_SECONDS = 60.0
_ATTEMPT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
# A list of 100,000 jobs fits.
_REPLY_BYTES_MAX = 64 << 20

_ADVICE = {
    "unauthorized": "Set MUSTER_TOKEN or MUSTER_TOKEN_FILE to a token that this server knows.",
    "forbidden": "Unset MUSTER_TENANT, or use that tenant's token.",
    "quota": "End a job that `muster job list` shows, or ask the operator for a larger quota.",
    "conflict": "Choose another name, or end the old job with `muster job end`.",
    "rank_taken": "Choose another name, or end the old job with `muster job end`.",
    "unconfirmed": "If they were, end the old job with `muster job end`.",
}
_WRONG_ADDRESS = (
    "Check that this is musterd's admin address and not a job's port, "
    "and that it starts with https:// if and only if the server has admin_tls."
)

log = logging.getLogger(__package__)


@dataclasses.dataclass(frozen=True)
class Job:
    """One attempt of a job, as it was when the server answered."""

    name: str
    tenant: str
    id: str
    kind: str
    host: str
    port: int
    ranks: int | None
    spread: bool
    networks: list[str]
    tls: bool
    relay_only: bool
    connections: int
    clients_seen: int
    holds: int


def attempts(patience_seconds: float) -> Iterator[None]:
    """Yields at once, then after growing random pauses until the time is up."""
    deadline = time.monotonic() + patience_seconds
    pause = _FIRST_PAUSE_SECONDS
    yield
    while (left := deadline - time.monotonic()) > 0:
        # Not the module's generator: training code seeds that one alike on every rank.
        time.sleep(min(left, random.SystemRandom().uniform(pause / 2, pause)))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        yield


@dataclasses.dataclass(frozen=True)
class Api:
    """Every request is safe to repeat. One that takes a `Job` reaches that attempt alone."""

    settings: Settings
    patience_seconds: float = PATIENCE_SECONDS

    def without_retries(self) -> Api:
        return Api(self.settings, 0)

    def create(self, name: str, fields: Mapping[str, object], attempt: str | None = None) -> Job:
        """With an `attempt`, it joins that one and creates nothing."""
        query = {"id": attempt} if attempt else {}
        return self._job(self._call("PUT", f"/{quote(name, safe='')}", fields, **query))

    def jobs(self, tenant: str) -> list[Job]:
        return [self._job(job) for job in self._call("GET", "", tenant=tenant).get("jobs", [])]

    # These return whether the job was still there.

    def is_live(self, job: Job) -> bool:
        return self._call_on(job, "GET")

    def set_ranks(self, job: Job, ranks: int) -> bool:
        return self._call_on(job, "PUT", body={"ranks": ranks})

    def end(self, job: Job) -> bool:
        return self._call_on(job, "DELETE")

    def renew_hold(self, job: Job, hold: str, ttl_seconds: int) -> bool:
        return self._call_on(job, "PUT", f"/holds/{hold}", {"ttl_seconds": ttl_seconds})

    def drop_hold(self, job: Job, hold: str) -> bool:
        return self._call_on(job, "DELETE", f"/holds/{hold}")

    def _call_on(self, job: Job, method: str, path: str = "", body: object = None) -> bool:
        path = f"/{quote(job.name, safe='')}{path}"
        try:
            self._call(method, path, body, id=job.id, tenant=job.tenant)
        except RefusedError as error:
            if error.code != "not_found":
                raise
            return False
        return True

    def _call(self, method: str, path: str, body: object = None, **query: str) -> dict[str, Any]:
        if self.settings.tenant:
            query.setdefault("tenant", self.settings.tenant)
        target = f"/v1/jobs{path}?{urlencode(query)}".rstrip("?")
        failure = None
        for _ in attempts(self.patience_seconds):
            try:
                return self._ask_any(method, target, body)
            except UnreachableError as error:
                if failure is None and self.patience_seconds:
                    log.warning("%s Trying for up to %g s.", error, self.patience_seconds)
                failure = error
        assert failure is not None
        raise failure

    def _ask_any(self, method: str, target: str, body: object) -> dict[str, Any]:
        """Asks each server in turn, until one is available."""
        servers, failures = self.settings.servers, []
        for server in servers.in_turn():
            # Before the answer, since a refusal also shows that the server is there.
            servers.current = server
            try:
                return self._interpret(server, *self._exchange(server, method, target, body))
            except UnreachableError as error:
                failures.append(str(error))
        raise UnreachableError(" ".join(failures))

    def _exchange(
        self, server: Server, method: str, target: str, body: object
    ) -> tuple[int, bytes]:
        tls, token, url = self.settings.tls, self.settings.token, self.settings.url_of(server)
        connection = (
            http.client.HTTPSConnection(*server, timeout=_ATTEMPT_SECONDS, context=tls)
            if tls
            else http.client.HTTPConnection(*server, timeout=_ATTEMPT_SECONDS)
        )
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        content = None if body is None else json.dumps(body).encode()
        try:
            connection.request(method, target, content, headers)
            with connection.getresponse() as response:
                content = response.read(_REPLY_BYTES_MAX)
                if response.length and len(content) < _REPLY_BYTES_MAX:
                    raise ConnectionError("the reply was cut short")
                return response.status, content
        except ssl.SSLCertVerificationError as error:
            raise MusterError(
                f"cannot trust {url}: {error.verify_message.rstrip('.')}. Set MUSTER_CA to "
                "the authority that signed its certificate, and use a host name that it lists."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            garbled = isinstance(error, ssl.SSLError) or not isinstance(error, OSError)
            if garbled and not isinstance(error, ssl.SSLEOFError):
                raise self._not_the_api(ascii(error)[:200]) from None
            raise UnreachableError(
                f"cannot reach musterd at {url}: {error}. {_WRONG_ADDRESS}"
            ) from None
        finally:
            connection.close()

    def _interpret(self, server: Server, status: int, content: bytes) -> dict[str, Any]:
        url = self.settings.url_of(server)
        try:
            reply = dict(json.loads(content))
            if status in (200, 201):
                return reply
            code, message = str(reply["error"]["code"]), reply["error"]["message"]
        except (ValueError, TypeError, KeyError):
            if status in (502, 503, 504):
                raise UnreachableError(f"{url} answered {status}.") from None
            raise self._not_the_api(f"status {status}") from None
        text = f"musterd at {url} refused: {message}. {_ADVICE.get(code, '')}".strip()
        raise UnreachableError(text) if status in (408, 503) else RefusedError(text, code)

    def _job(self, reply: dict[str, Any]) -> Job:
        try:
            return Job(**{field.name: reply[field.name] for field in dataclasses.fields(Job)})
        except KeyError as error:
            raise self._not_the_api(f"a job without {error}") from None

    def _not_the_api(self, detail: str) -> MusterError:
        url = self.settings.url_of(self.settings.servers.current)
        return MusterError(f"{url} is not the job API ({detail}). {_WRONG_ADDRESS}")
