"""Who may connect to a job. The server forgets this when a job ends, so each launch says it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ._errors import MusterError


@dataclasses.dataclass(frozen=True)
class Limits:
    """`None` leaves a limit to the job that exists, or else to the server's default."""

    networks: list[str] | None
    tls: bool | None
    relay_only: bool | None

    def fields(self) -> dict[str, object]:
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if value is not None}


def network_list(networks: str | Iterable[object] | None) -> list[str] | None:
    """A text has `+` or spaces between its networks, since --rdzv-conf takes the commas."""
    if networks is None:
        return None
    if isinstance(networks, str):
        networks = networks.replace("+", " ").split()
    # To the server, no network means any.
    if not (listed := [str(network) for network in networks]):
        raise MusterError("networks names no network: leave it out to allow any")
    return listed
