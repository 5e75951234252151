"""Checks the data on which a Federation is scored, and the names that go with them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from flight.errors import SetupError
from flight.evaluation.defaults import ScoredData
from flight.evaluation.sets import Sets
from flight.evaluation.unseen import Unseen
from flight.server.planning import check_dataset, check_datasets


def check_scored(
    clients: int,
    test_data: Any,
    client_test_data: Any,
    validation_data: Any,
    knn_data: Any,
    unseen_data: Any,
    client_names: Any,
    class_names: Any,
) -> ScoredData:
    if test_data is not None and client_test_data is not None:
        raise SetupError("test_data and client_test_data would both be logged as test/...: give one of them.")
    if knn_data is not None and not _is_pair(knn_data):
        raise SetupError("knn_data: give a pair of labelled data sets, (bank, queries).")
    scored = ScoredData()
    if test_data is not None:
        scored.test_data = _test_sets(test_data)
    if client_test_data is not None:
        scored.client_test_data = check_datasets("client_test_data", client_test_data, clients)
    if validation_data is not None:
        scored.validation_data = check_datasets("validation_data", validation_data, clients)
    if knn_data is not None:
        scored.knn_data = check_datasets("knn_data", knn_data, 2)
    if unseen_data is not None:
        scored.unseen_data = _unseen(unseen_data)
    if client_names is not None:
        scored.client_names = _client_names(client_names, clients, scored.unseen_data or ())
    if class_names is not None:
        scored.class_names = [str(name) for name in class_names]
    return scored


def _test_sets(given: Any) -> Sets:
    # A dict from 0, 1, ... to examples is a data set itself.
    if not isinstance(given, Mapping) or isinstance(given.get(0), tuple):
        return Sets([check_dataset("test_data", given)])
    sites = [key for key in given if key is not None]
    names = dict(zip(sites, _names("test_data", sites), strict=True))
    return Sets.pooled({names.get(key): check_dataset(f"test_data[{key!r}]", given[key]) for key in given})


def _unseen(given: Any) -> list[Unseen]:
    if not len(given):
        raise SetupError("unseen_data is empty. Give a pair for each unseen client, or leave it out.")
    named = isinstance(given, Mapping)
    names = _names("unseen_data", given) if named else [None] * len(given)
    clients: list[Unseen] = []
    for name, (key, pair) in zip(names, given.items() if named else enumerate(given), strict=True):
        where = f"unseen_data[{key!r}]"
        if not _is_pair(pair):
            raise SetupError(f"{where} is no pair: give (adaptation set, test set), or (None, test set).")
        adaptation = None if pair[0] is None else check_dataset(f"{where}[0]", pair[0])
        clients.append((name, adaptation, check_dataset(f"{where}[1]", pair[1])))
    return clients


def _client_names(given: Any, clients: int, unseen: Iterable[Unseen]) -> list[str] | None:
    """None, if they only repeat the ids."""
    names = _names("client_names", given)
    if len(names) != clients:
        raise SetupError(f"client_names has {len(names)} names for {clients} clients: give one for each.")
    if both := sorted({name for name, *_ in unseen if name} & set(names)):
        raise SetupError(
            f"{both[0]} is in client_names and in unseen_data. A client either trains or is unseen."
        )
    return None if all(name == str(client) for client, name in enumerate(names)) else names


def _names(argument: str, given: Iterable[Any]) -> list[str]:
    for name in given:
        if not isinstance(name, str | Integral) or name == "":
            raise SetupError(f"{argument} has the name {name!r}: use a text or a whole number.")
    names = [str(name) for name in given]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(f"{argument} has the name {twice[0]} twice. Give each its own.")
    return names


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
