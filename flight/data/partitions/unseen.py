"""Clients that take no part in training, and the test images of each site."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from flight.core.seeding import rng
from flight.data.checks import composed, listed, printable
from flight.data.images import UNLABELLED, ImageData, ImageSet
from flight.data.partitions.groups import at, in_both
from flight.data.partitions.subsets import labelled_subset
from flight.data.partitions.within import Parts, hold_out
from flight.errors import SetupError, check_count, nearest

# For each unseen client: whether it is a "site", and its indices into the "train" and the "test" set.
Withheld = dict[str, dict[str, Any]]


def choose_unseen(
    unseen: int | str | Sequence[str | int] | None, data: ImageData, numbers: list[str] | None, seed: int
) -> tuple[Withheld, list[str], list[str]]:
    """The sites to withhold before dealing, the dealt clients to withhold after it, and notes.

    `numbers` names the clients, unless they are the sites.
    """
    if unseen is None or (numbers is None and data.sites is None):
        return {}, [], []
    sites = sorted({str(site) for site in data.sites or ()})
    known = sorted({*sites, *(str(site) for site in data.test_sites or () if site is not None)})
    notes = []
    if isinstance(unseen, Integral):
        check_count("partition.unseen", unseen, least=0)
        among = numbers or sites
        order = numbers[::-1] if numbers else rng(seed, "unseen sites").permutation(sites).tolist()
        chosen = set(order[:unseen])
        if str(unseen) in known:
            notes.append(f"Warning: partition.unseen={unseen} is a count. [{unseen}] would name the site.")
    else:
        among = sites or numbers or []
        chosen = _named(unseen, known if sites else among)  # type: ignore[arg-type]
    if chosen >= set(among):
        raise SetupError(
            f"partition.unseen={printable(unseen)} withholds all {len(among)} "
            f"{'sites' if among is sites else 'clients'}, so none would train. Withhold fewer."
        )
    if among is not sites:
        return {}, [number for number in among if number in chosen], notes
    return of_sites(data, sorted(chosen)), [], notes


def of_sites(data: ImageData, names: Iterable[str]) -> Withheld:
    """What withholding these sites takes from the data."""

    def places(sites: list[Any] | None, name: str) -> list[int]:
        return [index for index, site in enumerate(sites or ()) if site is not None and str(site) == name]

    return {
        name: {"site": True, "train": places(data.sites, name), "test": places(data.test_sites, name)}
        for name in names
    }


def sites_in(withheld: Withheld | None) -> list[str]:
    return [name for name, client in (withheld or {}).items() if client["site"]]


def seen_indices(data: ImageData, withheld: Withheld | None, split: str = "train") -> np.ndarray:
    """The training or test images that belong to no unseen client."""
    gone = [index for indices in (withheld or {}).values() for index in indices[split]]
    return np.setdiff1d(np.arange(len(getattr(data, split))), np.array(gone, np.int64))


def without_unseen(data: ImageData, withheld: Withheld | None) -> ImageData:
    """The data with no unseen client's image in its test set or among those for kNN.

    Their training images only lose their labels, so that a partition's indices still hold.
    """
    if not withheld:
        return data
    labels, seen = np.full(len(data.train), UNLABELLED), seen_indices(data, withheld)
    labels[seen] = data.train.labels.numpy()[seen]
    changes: dict[str, Any] = {"train": data.train.relabelled(labels)}
    changes |= dict.fromkeys(("test", "test_sites", "test_groups", "knn_bank", "knn_queries"))
    if (other := data.labelled_set) is not None:
        other = without_unseen(other, of_sites(other, sites_in(withheld)))
        changes |= {"knn_bank": other.knn_bank, "knn_queries": other.knn_queries}
    elif data.test is not None and len(tested := seen_indices(data, withheld, "test")):
        test = data.test.subset(tested)
        changes |= {
            "test": test,
            "test_sites": at(data.test_sites, tested),
            "test_groups": at(data.test_groups, tested),
        }
        if len(bank := np.flatnonzero(labels >= 0)):
            changes |= {"knn_bank": data.train.subset(bank), "knn_queries": test}
    return replace(data, **changes)


def by_site(data: ImageData) -> ImageSet | dict[str | None, ImageSet] | None:
    """The test images, by site if any has one. Those of no site are under None."""
    members: dict[str | None, list[int]] = {}
    for index, site in enumerate(data.test_sites or ()):
        members.setdefault(None if site is None else str(site), []).append(index)
    if data.test is None or not members.keys() - {None}:
        return data.test
    return {site: data.test.subset(members[site]) for site in sorted(members, key=lambda site: site or "")}


def unseen_sets(
    data: ImageData,
    withheld: Withheld,
    holdout: float,
    labelled: float | None,
    personal: bool,
    seed: int,
    notes: list[str],
) -> dict[str, tuple[ImageSet, ImageSet]]:
    """For each unseen client that has labels, the images that it may adapt on and those that score it.

    A test split that flight drew is not a site's own: its purpose is to keep images from training.
    """
    pairs, drawn = {}, "holdout" in data.record
    for name, indices in withheld.items():
        train = np.array(indices["train"], np.int64)
        own = data.test.subset(indices["test"]) if data.test is not None and indices["test"] else None
        if own is not None and (not drawn or (personal and not holdout)):
            test, where = own, "its own test images"
        elif not personal:
            test, where = data.train.subset(train), "all its images"
            test, train = test if own is None else ImageSet.joined([test, own]), train[:0]
        elif holdout:
            kept, (held,) = hold_out(data, {name: train}, holdout, rng(seed, "unseen client holdout"))
            test, train, where = data.train.subset(held), kept[name], "its hold-out"
        else:
            raise SetupError(
                f"Under a personal rule, the unseen client {printable(name)} adapts on its images, and it has no "
                "test images to be scored on. Keep some back with partition.holdout, such as 0.2."
            )
        adaptation, test = data.train.subset(train), test.subset((test.labels >= 0).nonzero().flatten())
        if labelled is not None:
            share = labelled if (adaptation.labels >= 0).any() else 0
            adaptation = adaptation.subset(labelled_subset(adaptation.labels, share, seed))
        if personal and len(test) and not len(adaptation):
            raise SetupError(
                f"Under a personal rule, the unseen client {printable(name)} adapts on its labelled training "
                "images, and it has none. Give it some, or withhold another."
            )
        if len(test):
            pairs[name] = adaptation, test
        scored = f"is scored on {where} ({len(test)})" if len(test) else "has no labels to be scored on"
        notes.append(f"Unseen: {printable(name)} takes no part, and {scored}.")
    return pairs


def cautions(data: ImageData, withheld: Withheld, parts: Parts, classes: list[str]) -> list[str]:
    """What makes the scores mean less than they seem to."""
    if not withheld:
        return []
    trained = np.concatenate(list(parts.values()))
    train, test = (
        np.array([index for indices in withheld.values() for index in indices[split]], np.int64)
        for split in ("train", "test")
    )
    labels, notes = set(data.train.labels[train].tolist()), []
    if data.test is not None:
        labels |= set(data.test.labels[test].tolist())
        if len(test) == len(data.test):
            notes.append("Warning: all the test images are unseen sites', so there is no test/... score.")
    if new := sorted(labels - set(data.train.labels[trained].tolist()) - {UNLABELLED}):
        names = (classes[label] if label < len(classes) else label for label in new)
        notes.append(f"Warning: unseen clients have classes that no client trains on: {listed(names)}")
    theirs = [*(at(data.groups, train) or ()), *(at(data.test_groups, test) or ())]
    if shared := in_both(at(data.groups, trained), theirs):
        notes.append(
            f"Warning: {len(shared)} groups have images both at unseen sites and in training, which flatters "
            f"unseen/...: {listed(shared)}"
        )
    return notes


def _named(unseen: str | Sequence[str | int], known: list[str]) -> set[str]:
    spellings = {composed(name): name for name in known}
    names = [composed(str(name)) for name in ([unseen] if isinstance(unseen, str) else unseen)]
    for name in names:
        if name not in spellings:
            raise SetupError(
                f"partition.unseen names {printable(name)}, which is not among {listed(known, 20)}."
                f"{printable(nearest(name, known))} Give a count, or names as in \"partition.unseen=['a b','1.50']\"."
            )
    return {spellings[name] for name in names}
