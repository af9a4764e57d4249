"""The two ways in which agents agree on a round: by their given ranks, or by torch's own rules."""

from __future__ import annotations

import copy
import socket
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import DistStoreError, PrefixStore, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from .._environment import environment
from .._errors import MusterError
from .._generations import Group
from .._launcher import tell
from .agents import Agents
from .rounds import Round, Seat


class StaticMeeting:
    def __init__(self, agents: Agents, rank: int, size: int, local_addr: str | None) -> None:
        if not 0 <= rank < size:
            raise MusterError(f"this would be node {rank} of {size}, but nodes count from 0")
        self._agents, self._rank, self._size, self._local_addr = agents, rank, size, local_addr
        self._has_met = False

    def next_round(self) -> Round:
        store = self._agents.store
        if self._size > 1:
            self._agents.note_waiting(self._size, self._rank)
        group = Group(store, "muster/static", self._size)
        number = group.begin(not self._has_met) if self._rank == 0 else group.enter(self._rank)
        self._has_met = True
        seat = Seat(PrefixStore(f"round-{number}", store), self._rank, self._size)
        made = Round(self._agents, seat, self._local_addr)
        self._agents.note_not_waiting()
        return made

    def nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def close(self) -> bool:
        return True


class _WatchedBackend(C10dRendezvousBackend):
    """Calls `on_poll` each time that torch reads the round's state, as it does while it waits."""

    on_poll: Callable[[], None] | None = None

    def get_state(self) -> tuple[bytes, Any] | None:
        if on_poll := self.on_poll:
            on_poll()
        return super().get_state()


class ElasticMeeting:
    def __init__(self, agents: Agents, parameters: RendezvousParameters, order: int | None) -> None:
        self._agents, self._local_addr = agents, parameters.local_addr
        self._host = socket.gethostname()
        # With room to spare, no one number must come.
        self._node = order if parameters.min_nodes == parameters.max_nodes else None
        parameters = copy.copy(parameters)
        # Agents may come by one name in different ways, and torch puts the id in its keys.
        parameters.run_id = agents.hold.name
        # Torch ranks the agents by this text, and we use it for nothing else.
        place = "last" if order is None else f"{order:010}"
        parameters.local_addr = f"{place}/{self._local_addr or self._host}"

        # A job that outlives one torchrun gives the next keys of its own.
        while True:
            number = int(agents.store.compare_set("muster/launch", "", "0"))
            store = PrefixStore(f"launch-{number}", agents.store)
            self._backend = _WatchedBackend(store, parameters.run_id)
            self._elastic = create_handler(store, self._backend, parameters)
            if not self._elastic.is_closed():
                break
            agents.store.compare_set("muster/launch", str(number), str(number + 1))
        if parameters.min_nodes < parameters.max_nodes:
            self._await_opening(store, number, parameters.max_nodes)

    def _await_opening(self, store: Store, number: int, nodes_max: int) -> None:
        """A node that comes too late for a launch must not run it again, with no others."""
        if store.check(["muster/open"]):
            return
        if number > 0:
            is_late = not self._agents.store.check([f"muster/member/{self._host}"])
        else:
            is_late = self._agents.hold.ask(is_late=nodes_max)
        if not is_late:
            store.set("muster/open", "")
        try:
            store.wait(["muster/open"])
        except DistStoreError:
            raise RendezvousClosedError(
                f"the launch of {self._agents.hold.name} has finished without this node, and none "
                "of its nodes has begun another. To start one here, give it a new --rdzv-id or "
                "MUSTER_LAUNCH_ID"
            ) from None

    def next_round(self) -> Round:
        deadline = time.monotonic() + self._elastic.settings.timeout.join.total_seconds()
        while time.monotonic() < deadline:
            try:
                info = self._join()
                self._agents.store.set(f"muster/member/{self._host}", "")
                seat = Seat(info.store, info.rank, info.world_size)
                made = Round(self._agents, seat, self._local_addr)
                if _are_all_present(seat):
                    return made
                made.leave(1)
            except (DistStoreError, Round.GoneError):
                pass
            tell("an agent was lost while the round was made; starting over")
        raise RendezvousTimeoutError("agents kept being lost until join_timeout passed")

    def _join(self) -> RendezvousInfo:
        self._backend.on_poll = self._report_waiting
        try:
            # Without this, torch starts a store for the workers on the first node.
            with environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"):
                return self._elastic.next_rendezvous()
        finally:
            self._backend.on_poll = None
            self._agents.note_not_waiting()

    def _report_waiting(self) -> None:
        """A spare node lacks nobody, and nor does a round that only waits out its last call."""
        state, nodes = self._elastic._state_holder.state, self._elastic.settings.min_nodes
        is_short = not state.complete and len(state.participants) < nodes
        if is_short and self._elastic._this_node in state.participants:
            node = self._node if self._node is not None and self._node < nodes else None
            self._agents.note_waiting(nodes, node)
        else:
            self._agents.note_not_waiting()

    def nodes_waiting(self) -> int:
        waiting = self._elastic.num_nodes_waiting()
        # While the server is away no agent is heard from, so torch drops them all and opens a new
        # round. Whoever joins that round is waiting for us too.
        state = self._elastic._state_holder.state
        return waiting or (0 if state.complete else len(state.participants))

    def is_closed(self) -> bool:
        return self._elastic.is_closed()

    def close(self) -> bool:
        return self._elastic.shutdown()


def _are_all_present(seat: Seat) -> bool:
    """Torch's agent gives up if a peer is missing from here on, so find that out first."""
    if seat.store.add("muster/present", 1) == seat.size:
        seat.store.compare_set("muster/verdict", "", "complete")
    try:
        verdict = seat.store.get("muster/verdict")
    except DistStoreError:
        verdict = seat.store.compare_set("muster/verdict", "", "incomplete")
    return verdict == b"complete"
