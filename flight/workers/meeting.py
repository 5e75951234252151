"""How the ranks find each other before a run, however often they have been restarted.

torchrun's store outlives a restart, so nothing in it is known to be fresh. Rank 0 therefore publishes a random
name for each attempt. The others sign in under that name with a random word each, and start once it reads those back.
"""

import atexit
import sys
import threading
import time
import uuid
from collections.abc import Callable

from torch import distributed

from flight.errors import FlightError, RunError
from flight.workers.links import SERVER, Links
from flight.workers.ranks import SWITCH
from flight.workers.venue import ANSWER, Venue

QUIET_SECONDS = 5.0  # before a rank first says whom it is waiting for
_LONGEST_SILENCE = 300.0
_MOST_NAMED = 16


class Meeting:
    """Begins at once, in a thread: a main thread that waited inside torch would be deaf to signals.

    Args:
        venue: Where the ranks meet. A meeting that fails leaves its error there, and every later one raises it.
    """

    def __init__(self, venue: Venue) -> None:
        if venue.failure is not None:
            raise venue.failure
        atexit.unregister(venue.sign_off)  # which would hang for as long as this meeting is using the store
        self.venue, self._rank, self._size = venue, venue.ranks.rank, venue.ranks.size
        self._word, self._began = uuid.uuid4().hex, time.monotonic()
        self._missing = [SERVER] if self._rank != SERVER else list(range(1, self._size))
        self._links: Links | None = None
        self._given_up = threading.Event()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> Links:
        """The links to the other ranks. Until all are there, it says from time to time who is missing.

        Args:
            seconds: How long to wait before giving up with a `RunError`.
        """
        began, due = time.monotonic(), QUIET_SECONDS
        try:
            while self._thread.is_alive() and not self._given_up.is_set():
                if (waited := time.monotonic() - began) >= seconds:
                    self.venue.failure = RunError(
                        f"Rank {self._rank} gave up after {waited:.0f} s of waiting for {self._awaited()}"
                    )
                    break
                if waited >= due:
                    print(f"Rank {self._rank} is waiting for {self._awaited()}", file=sys.stderr, flush=True)
                    due += min(2 * due, _LONGEST_SILENCE)
                time.sleep(0.01)
        finally:
            self._given_up.set()
            self._thread.join(2)
        if self._links is None:
            raise self.venue.failure or RunError(f"Rank {self._rank} has stopped waiting for the others.")
        self.venue.failure = None
        return self._links

    def close(self) -> None:
        """Stop waiting, and close the links if there are any."""
        self._given_up.set()
        if self._links is not None:
            self._links.close()

    def _awaited(self) -> str:
        if not (missing := self._missing):
            return (
                "its connections to the other ranks. If they have several networks, set GLOO_SOCKET_IFNAME."
            )
        names = ", ".join(map(str, missing[:_MOST_NAMED])) + ", ..." * (len(missing) > _MOST_NAMED)
        who = (
            f"rank{'s' * (len(missing) > 1)} {names} of {self._size}, at {self.venue.host}:{self.venue.port}."
        )
        if self.venue.met:
            return who
        return (
            f"{who} A missing rank may still be starting, or have ended with an error of its own. If each process "
            f"is meant to be a run of its own, set {SWITCH}=none."
        )

    def _attend(self) -> None:
        try:
            if not self._poll(lambda: self.venue.open() is not None):
                return
            store = self.venue.open()
            assert store is not None
            if (attempt := self._call(store) if self._rank == SERVER else self._answer(store)) is not None:
                self._missing = []
                own = distributed.PrefixStore(f"{attempt}/links", store)
                self._links = Links(own, self._rank, self._size, self.venue.is_private, ANSWER)
                self.venue.met = attempt
                if self._rank == SERVER:
                    atexit.register(self.venue.sign_off)
        except FlightError as error:
            self.venue.failure = error
        except Exception as error:
            reason = str(error).partition("\n")[0]
            self.venue.failure = RunError(
                f"Rank {self._rank} lost touch ({reason}) while waiting for {self._awaited()}"
            )

    def _poll(self, is_done: Callable[[], bool]) -> bool:
        """False if the wait was given up. The longer it lasts, the less often the store is asked."""
        while not is_done():
            if self._given_up.wait(min(0.01 + (time.monotonic() - self._began) / 20, 1)):
                return False
        return True

    def _call(self, store: distributed.Store) -> str | None:
        """Rank 0's part. It gives the attempt's name once all have signed in."""
        store.set("attempt", attempt := self._word)
        if not self._poll(lambda: self._are_all_in(store, attempt)):
            return None
        words = [store.get(f"{attempt}/{rank}").decode() for rank in range(1, self._size)]
        store.set(f"{attempt}/start", " ".join(words))
        return attempt

    def _answer(self, store: distributed.Store) -> str | None:
        """Every other rank's part. It gives the name of the attempt that starts with this process."""
        attempt = None

        def has_started() -> bool:
            nonlocal attempt
            if self.venue.met and store.check([f"{self.venue.met}/ended"]):
                raise RunError(
                    f"Rank {self._rank} has begun another run, but rank 0 has ended. "
                    "Have every rank call `fit` equally often."
                )
            if not store.check(["attempt"]):
                return False
            if attempt != (newest := store.get("attempt").decode()):
                store.set(f"{newest}/{self._rank}", self._word)
                attempt = newest
            if not store.check([f"{attempt}/start"]):
                self._are_all_in(store, attempt)
                return False
            self._missing = [SERVER]  # unless it started with this process, the attempt is an earlier one
            return self._word in store.get(f"{attempt}/start").decode()

        if self._poll(has_started):
            return attempt
        store.delete_key(f"{attempt}/{self._rank}")
        return None

    def _are_all_in(self, store: distributed.Store, attempt: str) -> bool:
        missing = [rank for rank in range(1, self._size) if not store.check([f"{attempt}/{rank}"])]
        self._missing = missing or [SERVER]
        return not missing
