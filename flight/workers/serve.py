"""A worker's side of the links: take jobs, return results."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flight.client.engine import Engine
from flight.core import Update, signals
from flight.core.messages import Job
from flight.core.usercode.carrying import Watch
from flight.errors import Interrupted, RunError, SetupError
from flight.workers.links import SERVER, Links


def receive(links: Links) -> dict[str, Any] | None:
    """The server's next message, or None if it has finished the run."""
    _, message = links.inbox.get()
    if "signal" in message:
        raise Interrupted(message["signal"])
    if "error" in message or message.get("ended"):
        raise RunError(f"Rank {links.rank} stops, as rank 0 has: {message.get('error') or message['ended']}")
    return None if "ended" in message else message


def serve(links: Links, engine: Engine) -> None:
    def check() -> None:
        signals.check()
        while links.alarms:  # skip the queued jobs, up to the message that ends the run
            if receive(links) is None:
                raise RunError(f"Rank {links.rank} stops, as rank 0 has left.")

    engine.check = check
    weights, watch = None, Watch(engine.brief)
    while (message := receive(links)) is not None:
        jobs = []
        for fields in message["jobs"].values():
            if fields["weights"] is not None:
                weights = fields["weights"].to(engine.device)
            jobs.append(Job(**{**fields, "weights": weights}))
        for ticket, result in zip(message["jobs"], watch.after(jobs, engine.run(jobs)), strict=True):
            kind, value = ("update", vars(result)) if isinstance(result, Update) else ("answer", result)
            links.send(SERVER, {"ticket": ticket, kind: value})


@contextmanager
def reporting(links: Links) -> Iterator[None]:
    """Tell the peers of any error, and close the links."""
    try:
        yield
    except BaseException as error:
        report(links, error)
        raise
    finally:
        links.close()


def report(links: Links, error: BaseException) -> None:
    """Tell the peers at the other end of `links` that `error` has ended this rank's run."""
    for peer in links.peers:
        links.send(peer, _message(error))


def _message(error: BaseException) -> dict[str, Any]:
    if isinstance(error, Interrupted):
        return {"signal": error.signal}
    cause = error.__cause__ if isinstance(error, RunError) else None
    trace = "".join(traceback.format_exception(cause)) if cause else None
    return {
        "error": str(error) or type(error).__name__,
        "setup": isinstance(error, SetupError),
        "trace": trace,
    }
