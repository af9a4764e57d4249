"""A job that this process holds."""

from __future__ import annotations

import atexit
import os
import random
import threading

from ._api import Api, log
from ._errors import MusterError

HOLD_TTL_SECONDS = 60


class Lease:
    """Creates or joins a job, and holds it until `release` or the end of the process."""

    def __init__(
        self, api: Api, name: str, hold: str, rank: int | None = None, **fields: object
    ) -> None:
        terms = _given(id=hold, ttl_seconds=HOLD_TTL_SECONDS, rank=rank)
        self.job = api.create(name, hold=terms, **_given(**fields))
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

    def _renew(self) -> None:
        jitter = random.SystemRandom()
        # Two renewals in a row may fail without the hold lapsing.
        while not self._released.wait(HOLD_TTL_SECONDS * jitter.uniform(0.15, 0.25)):
            with self._turn:
                if self._released.is_set():
                    return
                try:
                    if not self._api.renew_hold(self.job, self._hold, HOLD_TTL_SECONDS):
                        log.warning("job %s has ended; `muster why` says how", self.job.name)
                        return
                except MusterError as error:
                    log.warning("cannot renew the hold on job %s: %s", self.job.name, error)


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
