"""One round of an elastic launch: the agents that made it, and their workers' lease."""

from __future__ import annotations

import dataclasses
import json

from torch.distributed import Store
from torch.distributed.elastic.rendezvous import RendezvousInfo

from ._api import Job, log
from ._errors import MusterError
from ._launch import Launch
from ._lease import Lease
from ._relay import Relay

# In the round's keys.
_LEASE = "muster/lease"
_ROSTER = "muster/roster"
_PRESENT = "muster/present"
_VERDICT = "muster/verdict"
# Written by torch's agent once the round is made, for each agent: [first rank, world size, ...].
_ASSIGNED_RANKS = "torchelastic/assigned_ranks/{}"

# In the generation's keys, for the next round's first agent to clear up.
_LAST_LEASE = "muster/last_lease"
_LAST_ROSTER = "muster/last_roster"


class AgentLostError(Exception):
    """An agent was counted into the round and never turned up."""


class Round:
    def __init__(self, launch: Launch, generation: Store, info: RendezvousInfo) -> None:
        self._launch = launch
        self._generation = generation
        self._store = info.store
        self._is_first = info.rank == 0
        self._agent, self._agents = info.rank, info.world_size
        self._ranks_reported = False
        self.relay: Relay | None = None
        self._lease = self._open_lease() if self._is_first else self._join_lease()
        self.job = self._lease.job
        try:
            if self._is_first:
                generation.set(_LAST_LEASE, json.dumps(dataclasses.asdict(self.job)))
                self._store.set(_LEASE, self.job.name)
            self.relay = launch.relay_for_workers(self.job)
            self._call_roll(info.world_size)
            if self._is_first:
                self._drop_holds_of_lost_agents()
        except BaseException:
            self.leave()
            raise

    def report_ranks(self) -> None:
        """Tells the server of the ranks, which a handler learns only after the round is made."""
        if self._ranks_reported or not (self._is_first or self.relay):
            return
        self._ranks_reported = True
        try:
            if not self._store.check([_ASSIGNED_RANKS.format(self._agent)]):
                return
            first, ranks = self._assignment(self._agent)
            if self.relay:
                is_last = self._agent + 1 == self._agents
                end = ranks if is_last else self._assignment(self._agent + 1)[0]
                self.relay.expect(range(first, end))
            if self._is_first:
                self._launch.api.without_retries().set_ranks(self.job, ranks)
        except (MusterError, ValueError, LookupError) as error:
            log.warning("`muster why` will not know the ranks of job %s: %s", self.job.name, error)

    def leave(self) -> None:
        if self.relay:
            self.relay.release()
        self._lease.release()

    def _assignment(self, agent: int) -> tuple[int, int]:
        first, ranks, *_ = json.loads(self._store.get(_ASSIGNED_RANKS.format(agent)))
        return first, ranks

    def _open_lease(self) -> Lease:
        # Ended first, so that a restart fits in the quota that the launch did.
        if self._generation.check([_LAST_LEASE]):
            self._launch.api.end(Job(**json.loads(self._generation.get(_LAST_LEASE))))
        return self._launch.lease_round(self._launch.next_round_name())

    def _join_lease(self) -> Lease:
        return self._launch.lease_round(self._store.get(_LEASE).decode())

    def _call_roll(self, agents: int) -> None:
        """Torch's agent gives up if a peer is missing from here on, so find that out first."""
        # Torch's type stubs leave this method out.
        self._store.append(_ROSTER, f"{self._launch.hold} ")  # type: ignore[attr-defined]
        if self._store.add(_PRESENT, 1) == agents:
            self._store.compare_set(_VERDICT, "", "complete")
        try:
            verdict = self._store.get(_VERDICT)
        except RuntimeError:
            verdict = self._store.compare_set(_VERDICT, "", "incomplete")
        if verdict != b"complete":
            raise AgentLostError

    def _drop_holds_of_lost_agents(self) -> None:
        roster = self._store.get(_ROSTER).decode()
        if self._generation.check([_LAST_ROSTER]):
            last_roster = self._generation.get(_LAST_ROSTER).decode()
            for hold in set(last_roster.split()) - set(roster.split()):
                self._launch.api.drop_hold(self._launch.job, hold)
        self._generation.set(_LAST_ROSTER, roster)
