"""The epsilon of Poisson-sampled Gaussian rounds, from Google's dp-accounting."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from flight.errors import SetupError, check_choice, check_count, check_positive, check_range

ACCOUNTANTS = ("rdp", "pld")
_PRECISION = 1.001
_LEAST_NOISE, _MOST_NOISE = 2.0**-10, 2.0**20


def dp_epsilon(
    noise_multiplier: float, rate: float, rounds: int, delta: float, accountant: str = "rdp"
) -> float:
    """Return the epsilon that training under `ClientDP` spends. It needs the extra `privacy`.

    The guarantee is for populations that differ by adding or removing one client.

    Args:
        noise_multiplier: The standard deviation of the noise on the sum of the deltas, divided by the clipping norm.
        rate: Each client's chance of being drawn in a round.
        rounds: The number of rounds. With 0, nothing is spent.
        delta: The chance with which the guarantee may fail.
        accountant: How the rounds are added up: "rdp", or the tighter and slower "pld".
    """
    check_range("noise_multiplier", noise_multiplier, 0)
    _check(rate, rounds, delta, accountant)
    return _epsilon(float(noise_multiplier), float(rate), int(rounds), float(delta), accountant)


def dp_noise_multiplier(
    epsilon: float, rate: float, rounds: int, delta: float, accountant: str = "rdp"
) -> float:
    """Return the smallest noise multiplier, to within 0.1%, that keeps to a budget. It needs the extra `privacy`.

    Args:
        epsilon: The most that all rounds together may spend.
        rate: Each client's chance of being drawn in a round.
        rounds: The number of rounds. With 0, nothing is spent.
        delta: The chance with which the guarantee may fail.
        accountant: How the rounds are added up: "rdp", or the tighter and slower "pld".
    """
    check_positive("epsilon", epsilon)
    _check(rate, rounds, delta, accountant)
    if not rounds or not rate:
        return 0.0

    def suffices(noise: float) -> bool:
        if not _LEAST_NOISE <= noise <= _MOST_NOISE:
            raise SetupError(
                f"epsilon={epsilon} with delta={delta} needs a noise multiplier outside {_LEAST_NOISE:.0e} to "
                f"{_MOST_NOISE:.0e}. Choose a less extreme epsilon, or give the noise multiplier itself."
            )
        return dp_epsilon(noise, rate, rounds, delta, accountant) <= epsilon

    high = 1.0
    while not suffices(high):
        high *= 2
    while suffices(low := high / 2):
        high = low
    while high > low * _PRECISION:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def check_delta(name: str, delta: float) -> None:
    check_positive(name, delta)
    if delta >= 1:
        raise SetupError(
            f"{name}={delta}: use a chance below 1, and well below 1 over the number of clients."
        )


def library() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise SetupError(
            "Epsilon comes from dp-accounting. In flight's folder, run: pip install -e '.[privacy]'"
        ) from error
    return dp_accounting


def _check(rate: float, rounds: int, delta: float, accountant: str) -> None:
    check_range("rate", rate, 0, 1)
    check_count("rounds", rounds, least=0)
    check_delta("delta", delta)
    check_choice("accountant", accountant, ACCOUNTANTS)


@lru_cache(maxsize=1024)
def _epsilon(noise: float, rate: float, rounds: int, delta: float, accountant: str) -> float:
    if not rounds or not rate:
        return 0.0
    if accountant == "pld":
        return float(library().pld.PLDAccountant().compose(_round(noise, rate), rounds).get_epsilon(delta))
    one = _renyi(noise, rate)
    return float(library().rdp.compute_epsilon(one.orders, rounds * one.rdp, delta)[0])


@lru_cache(maxsize=64)
def _renyi(noise: float, rate: float) -> Any:
    """One round's divergences, which are slow to compute and add up over rounds."""
    with _without_notes_on_orders():
        return library().rdp.RdpAccountant().compose(_round(noise, rate))


def _round(noise: float, rate: float) -> Any:
    return library().PoissonSampledDpEvent(rate, library().GaussianDpEvent(noise))


@contextmanager
def _without_notes_on_orders() -> Iterator[None]:
    """The library warns of each order that it leaves out, which can only raise epsilon."""
    library()

    def matters(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in record.getMessage()

    logging.getLogger("absl").addFilter(matters)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(matters)
