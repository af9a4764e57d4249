"""The back end as torchrun sees it."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator

from torch.distributed import DistStoreError
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from .._environment import environment
from .._errors import MusterError, UnreachableError
from .._launcher import Launcher, tell
from .agents import Agents
from .flags import REPLACES, stated_flags
from .meetings import ElasticMeeting, StaticMeeting
from .rounds import Round


class MusterHandler(RendezvousHandler):
    def __init__(self, parameters: RendezvousParameters) -> None:
        self._round: Round | None = None
        self._workers_environment = contextlib.ExitStack()
        self._has_lost_store = False
        self._nodes_waiting = 0
        with _as_rendezvous_errors():
            self._agents = Agents(parameters)
            try:
                self._meeting = _meeting(self._agents, parameters)
            except BaseException:
                self._agents.hold.release(1)
                raise
        # Torch names a directory for this, which an id that is meant for a job may not suit.
        is_kept = parameters.get(REPLACES) and parameters.run_id != "none"
        self._run_id: str = parameters.run_id if is_kept else self._agents.hold.name

    def get_backend(self) -> str:
        return "muster"

    def get_run_id(self) -> str:
        return self._run_id

    @property
    def use_agent_store(self) -> bool:
        """Makes worker 0 a client like the rest."""
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        # The agent stops its workers for a node that waits, which is no fault of this host's.
        self._leave_round(-int(signal.SIGTERM) if self._nodes_waiting else 1)
        self._nodes_waiting = 0
        with _as_rendezvous_errors():
            self._round = self._meeting.next_round()
        seat, hold = self._round.seat, self._round.hold
        self._workers_environment.enter_context(environment(**hold.exports))
        if seat.rank == 0:
            tell(f"the workers meet in job {hold.name}")
        address = RendezvousStoreInfo(*hold.facts["master"])
        return RendezvousInfo(seat.store, seat.rank, seat.size, address)

    def num_nodes_waiting(self) -> int:
        """The agent polls this while its workers run, and would kill them on an exception."""
        if self._has_lost_store:
            return 0
        try:
            if self._round:
                self._round.report_ranks()
            self._nodes_waiting = self._meeting.nodes_waiting()
            return self._nodes_waiting
        except (RendezvousError, RuntimeError) as error:
            # A request that timed out has had its answer since, so the server is back.
            if isinstance(error, DistStoreError) or isinstance(error.__cause__, DistStoreError):
                return 0
            self._has_lost_store = True
            tell(f"the server is away, and the workers are left to run: {error}")
            return 0

    def is_closed(self) -> bool:
        return self._meeting.is_closed()

    def set_closed(self) -> None:
        self._meeting.close()

    def shutdown(self) -> bool:
        # torchrun calls this from a `finally`, and says in no other way how its workers did.
        status = int(sys.exc_info()[1] is not None)
        try:
            # An agent that could not get into a round must not close the launch for the rest.
            return self._round is None or self._meeting.close()
        finally:
            self._leave_round(status)
            self._agents.hold.release(status)

    def _leave_round(self, status: int) -> None:
        self._workers_environment.close()
        if self._round:
            self._round.leave(status)
        self._round = None


def _meeting(agents: Agents, parameters: RendezvousParameters) -> StaticMeeting | ElasticMeeting:
    if agents.is_alone:
        return StaticMeeting(agents, 0, 1, parameters.local_addr)
    if agents.is_static:
        rank, size = parameters.get("rank"), parameters.max_nodes
        return StaticMeeting(agents, rank, size, parameters.local_addr)
    flags = stated_flags(Launcher.find())
    orders = (
        flags.node_rank if flags else None,
        parameters.get_as_int("rank"),
        agents.hold.facts["node_rank"],
    )
    return ElasticMeeting(agents, parameters, next((it for it in orders if it is not None), None))


@contextlib.contextmanager
def _as_rendezvous_errors() -> Iterator[None]:
    try:
        yield
    except MusterError as error:
        kind = RendezvousConnectionError if isinstance(error, UnreachableError) else RendezvousError
        raise kind(str(error)) from error.__cause__
