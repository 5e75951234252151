"""Joining the ranks that torchrun or srun started."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from flight.errors import FlightError
from flight.workers.links import SERVER, Links
from flight.workers.meeting import Meeting
from flight.workers.ranks import Ranks
from flight.workers.serve import report, reporting
from flight.workers.venue import find_venue

PATIENCE = timedelta(minutes=30)  # the other ranks of a script may still be reading their data
LAST_CALL = timedelta(seconds=30)  # for which a rank that has failed stays, in order to tell the others
_early: list[Meeting] = []


@contextmanager
def joined(ranks: Ranks) -> Iterator[Links | None]:
    """Links to the other ranks, if there are any, which learn of whatever error ends the block.

    Every rank enters this once for each run, so that one launch can serve a sweep.
    """
    if ranks.size == 1:
        yield None
    elif _early:
        yield _wait(_early.pop(), PATIENCE)
    else:
        with reporting(links := _wait(Meeting(find_venue(ranks)), PATIENCE)):
            yield links


@contextmanager
def together(ranks: Ranks) -> Iterator[None]:
    """Stretch the one `joined` inside the block over all of it, which may read data before and evaluate after.

    So the other ranks hear of a failure at any point, and none of them ends or moves on while rank 0 is at work.
    """
    if ranks.size == 1:
        yield
        return
    _early.append(meeting := Meeting(find_venue(ranks)))
    try:
        yield
    except BaseException as error:
        with suppress(FlightError):
            links = _wait(meeting, LAST_CALL) if isinstance(error, Exception) else meeting.wait(0)
            report(links, error)
        raise
    finally:
        _early.clear()
        meeting.close()


def _wait(meeting: Meeting, patience: timedelta) -> Links:
    """Between two runs rank 0 may work alone for any time. If it ends, the store or the launcher ends the wait."""
    endless = meeting.venue.met is not None and meeting.venue.ranks.rank != SERVER
    return meeting.wait(math.inf if endless else patience.total_seconds())
