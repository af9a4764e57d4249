"""One round of a launch: the job in which its workers meet."""

from __future__ import annotations

import dataclasses
import json

from torch.distributed import Store

from .._errors import MusterError, UnreachableError
from .._hold import Hold
from .agents import Agents

# In the round's keys: its job's name and id.
_JOB = "muster/job"
# Written by torch's agent once the round is made, for each agent: [first rank, world size, ...].
_ASSIGNED_RANKS = "torchelastic/assigned_ranks/{}"
# In the launch's keys, for the next round's first agent to end.
_LAST_JOB = "muster/last_job"


@dataclasses.dataclass(frozen=True)
class Seat:
    """An agent's place among the round's agents, and the keys that they share."""

    store: Store
    rank: int
    size: int


class Round:
    class GoneError(MusterError):
        """Its job ended before this agent had joined it."""

    def __init__(self, agents: Agents, seat: Seat, local_addr: str | None) -> None:
        self.seat = seat
        self._has_reported = False
        flags = ["--round"]
        if agents.is_static and agents.endpoint:
            host, port = agents.endpoint
            flags += [f"--master-host={host}", f"--master-port={port}"]
        elif local_addr and seat.rank == 0:
            flags.append(f"--master-host={local_addr}")
        self.hold = self._open(agents, flags) if seat.rank == 0 else self._join(agents, flags)

    def _open(self, agents: Agents, flags: list[str]) -> Hold:
        # Ended first, so that a restart fits in the quota that the launch did.
        if agents.store.check([_LAST_JOB]):
            agents.hold.ask(end=agents.store.get(_LAST_JOB).decode())
        if agents.is_static:
            # So an agent that has its round knows that no node is missing.
            self.seat.store.wait([f"muster/here/{rank}" for rank in range(1, self.seat.size)])
        if agents.is_static and agents.endpoint:
            # The workers are to have that port, once no agent needs it to find the job.
            agents.hold.ask(stop_listening=agents.endpoint[1])
        hold = Hold([*flags, "--hosts", f"--job={agents.next_round_name()}"], agents.hold.exports)
        try:
            agents.store.set(_LAST_JOB, hold.name)
            self.seat.store.set(_JOB, f"{hold.name} {hold.facts['id']}")
        except BaseException:
            hold.release(1)
            raise
        return hold

    def _join(self, agents: Agents, flags: list[str]) -> Hold:
        self.seat.store.set(f"muster/here/{self.seat.rank}", "")
        name, attempt = self.seat.store.get(_JOB).decode().split()
        try:
            return Hold([*flags, f"--job={name}", f"--attempt={attempt}"], agents.hold.exports)
        except UnreachableError:
            raise
        except MusterError as error:
            raise self.GoneError(error) from None

    def report_ranks(self) -> None:
        """Tells the server of the ranks, which a handler learns only after the round is made."""
        if self._has_reported:
            return
        self._has_reported = True
        if not self.seat.store.check([_ASSIGNED_RANKS.format(self.seat.rank)]):
            return
        first, ranks = self._assignment(self.seat.rank)
        is_last = self.seat.rank + 1 == self.seat.size
        self.hold.tell(
            expect=[first, ranks if is_last else self._assignment(self.seat.rank + 1)[0]]
        )
        if self.seat.rank == 0:
            self.hold.tell(ranks=ranks)

    def leave(self, status: int) -> None:
        self.hold.release(status)

    def _assignment(self, agent: int) -> tuple[int, int]:
        first, ranks, *_ = json.loads(self.seat.store.get(_ASSIGNED_RANKS.format(agent)))
        return first, ranks
