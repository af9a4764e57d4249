"""A job that this process holds."""

from __future__ import annotations

import atexit
import os
import random
import threading
import time
from collections.abc import Mapping

from ._api import Api, log
from ._errors import MusterError

HOLD_TTL_SECONDS = 60
# A newcomer waits for a renewal, so the first few holders renew after a small part of their age.
_BRISK_HOLDERS_MAX = 4
_BRISK_PART_OF_AGE = 1 / 8
_BRISK_PAUSE_SECONDS_MIN = 0.25


class Lease:
    """Creates or joins a job, and holds it until `release` or the end of the process.

    With `waited_ms` it is a launcher, which joins other launchers only if they show that they live.
    """

    def __init__(
        self,
        api: Api,
        name: str,
        hold: str,
        fields: Mapping[str, object],
        *,
        attempt: str | None = None,
        rank: int | None = None,
        waited_ms: int | None = None,
    ) -> None:
        terms = _given(id=hold, ttl_seconds=HOLD_TTL_SECONDS, rank=rank, waited_ms=waited_ms)
        self.job = api.create(name, _given(hold=terms, **fields), attempt)
        self._taken = time.monotonic()
        self._is_brisk = waited_ms is not None and self.job.holds <= _BRISK_HOLDERS_MAX
        self._api = api.without_retries()
        self._hold = hold
        self._owner = os.getpid()
        self._released = threading.Event()
        # Keeps a renewal in flight from taking the hold again after its release. Reentrant,
        # because the garbage collector may release from the renewing thread.
        self._turn = threading.RLock()
        threading.Thread(target=self._renew, name="muster-hold", daemon=True).start()
        # torchrun does not shut its handler down after a signal.
        atexit.register(self.release)

    def release(self) -> None:
        # A forked child has a copy of this object, but the hold is its parent's.
        if os.getpid() != self._owner or self._released.is_set():
            return
        self._released.set()
        atexit.unregister(self.release)
        with self._turn:
            try:
                self._api.drop_hold(self.job, self._hold)
            except MusterError as error:
                log.warning("the hold on job %s is left to lapse: %s", self.job.name, error)

    def _pause_seconds(self) -> float:
        # Two renewals in a row may fail without the hold lapsing.
        pause = HOLD_TTL_SECONDS / 4
        if self._is_brisk:
            brisk = (time.monotonic() - self._taken) * _BRISK_PART_OF_AGE
            pause = min(pause, max(brisk, _BRISK_PAUSE_SECONDS_MIN))
        return pause * random.SystemRandom().uniform(0.6, 1)

    def _renew(self) -> None:
        while not self._released.wait(self._pause_seconds()):
            with self._turn:
                if self._released.is_set():
                    return
                try:
                    if not self._api.renew_hold(self.job, self._hold, HOLD_TTL_SECONDS):
                        log.warning("job %s has ended; `muster why` says how", self.job.name)
                        return
                except MusterError as error:
                    self._is_brisk = False
                    log.warning("cannot renew the hold on job %s: %s", self.job.name, error)


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
