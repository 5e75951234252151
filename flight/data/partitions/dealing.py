"""Dealing the training images to clients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flight.core.seeding import rng
from flight.data.checks import check_fraction, check_unused, listed
from flight.data.images import ImageData, ImageSet, refuse_doubtful_layout
from flight.data.partitions import dirichlet
from flight.data.partitions.groups import Units, at
from flight.data.partitions.subsets import labelled_subset, shuffled_classes
from flight.data.partitions.unseen import (
    Withheld,
    by_site,
    cautions,
    choose_unseen,
    seen_indices,
    unseen_sets,
    without_unseen,
)
from flight.data.partitions.within import Parts, hold_out, keep_labelled
from flight.errors import SetupError, check_choice, check_count, check_flag, check_positive

_SETTINGS = {
    "iid": (),
    "classes": ("per_client", "allow_unused_classes"),
    "dirichlet": ("alpha", "min_size", "sizes"),
    "natural": (),
}


@dataclass(frozen=True, eq=False)
class Partition:
    """The images of each client, as `partition` dealt them.

    Attributes:
        train: Each client's training images, for a Federation's `datasets`.
        holdout: Each client's validation images, for its `validation_data`, or None without a hold-out.
        names: Each client's name, for its `client_names`.
        classes: The name of each class, from label 0.
        counts: The number of training images that each client has of each class, of shape (clients, classes).
        assignment: For each client, the indices of its training images in the source's training set.
        holdout_assignment: The same for its validation images, or None.
        set_aside: The indices of the images that were removed before dealing.
        notes: Sentences for the user, such as on images that went to no client.
        test: The test images, for a Federation's `test_data`. It is a dict by site if they have sites.
        unseen: Each unseen client's adaptation and test images by name, for its `unseen_data`, or None.
        withheld: Each unseen client's indices in the source's two sets, under "train" and "test", or None.
    """

    train: list[ImageSet] = field(repr=False)
    holdout: list[ImageSet] | None = field(repr=False)
    names: list[str]
    classes: list[str]
    counts: np.ndarray = field(repr=False)
    assignment: list[np.ndarray] = field(repr=False)
    holdout_assignment: list[np.ndarray] | None = field(repr=False)
    set_aside: np.ndarray = field(repr=False)
    notes: list[str]
    test: ImageSet | dict[str | None, ImageSet] | None = field(default=None, repr=False)
    unseen: dict[str, tuple[ImageSet, ImageSet]] | None = field(default=None, repr=False)
    withheld: Withheld | None = field(default=None, repr=False)

    @property
    def sizes(self) -> list[int]:
        """The number of training images that each client has. Unlike `counts`, it includes the unlabelled ones."""
        return [len(indices) for indices in self.assignment]

    def record(self) -> dict[str, Any]:
        """Return everything but the pixels, as data for JSON."""
        held = self.holdout_assignment
        return {
            "clients": self.names,
            "classes": self.classes,
            "sizes": self.sizes,
            "counts": self.counts.tolist(),
            "assignment": [indices.tolist() for indices in self.assignment],
            "holdout": None if held is None else [indices.tolist() for indices in held],
            "set_aside": self.set_aside.tolist(),
            "notes": self.notes,
            **({"unseen": self.withheld} if self.withheld else {}),
        }


def partition(
    data: ImageData,
    name: str = "iid",
    *,
    clients: int | None,
    seed: int,
    per_client: int = 2,
    allow_unused_classes: bool = False,
    alpha: float = 0.1,
    min_size: int = 10,
    sizes: str | Sequence[int] | None = None,
    holdout: float = 0.0,
    set_aside: float = 0.0,
    unseen: int | str | Sequence[str | int] | None = None,
    labelled: float | None = None,
    personal: bool = False,
) -> Partition:
    """Deal the training images to clients. No image goes to two, and the notes tell of any that goes to none.

    If the data have groups, such as patients, every draw except that of `labelled` takes whole groups, and counts
    groups in place of images.

    Args:
        data: The images, as `load_images` returns them.
        name: How they are dealt. "iid" deals at random, in parts that differ by at most one image. "classes" gives
            each client a few classes in turn, and cuts a class evenly among its clients. "dirichlet" draws the shares
            of the classes from a Dirichlet distribution. "natural" makes one client of each site.
        clients: The number of clients. Under "natural" it may be None.
        seed: The seed of all the draws.
        per_client: Under "classes", the number of classes that each client gets.
        allow_unused_classes: Under "classes", whether to accept that some classes go to no client.
        alpha: Under "dirichlet", the distribution's concentration. A smaller one makes clients differ more.
        min_size: Under "dirichlet" without `sizes`, the fewest images that a client gets, its hold-out included.
        sizes: Under "dirichlet", each client's exact number of images, as a list or as "equal". By default the draw
            decides.
        holdout: The fraction of its images that each client keeps back for validation.
        set_aside: The fraction of each class that is removed before dealing, for later fine-tuning. It is
            `labelled_subset(data.train.labels, set_aside, seed)`.
        unseen: Clients that take no part in training or in the test set, and are scored apart. Give their number, or
            a list of sites' names.
        labelled: The fraction of each class that a client trains on, of the images that remain after its hold-out.
            `labelled_subset` chooses them. By default it trains on all.
        personal: Set it under a personal rule, where unseen clients adapt on their training images. Those without
            test images are then scored on their hold-out.
    """
    check_choice("partition", name, _SETTINGS)
    check_unused(partition, locals(), "partition", name, _SETTINGS)
    check_count("seed", seed, least=0)
    check_fraction("partition.holdout", holdout)
    check_fraction("partition.set_aside", set_aside)
    check_flag("personal", personal)
    if clients is not None or name != "natural":
        check_count("clients", clients)
    if name != "natural":
        refuse_doubtful_layout(data)

    numbers = None if name == "natural" else [str(client) for client in range(clients or 0)]
    withheld, leaving, notes = choose_unseen(unseen, data, numbers, seed)
    labels = without_unseen(data, withheld).train.labels.numpy()
    if set_aside and not (labels >= 0).any():
        raise SetupError("partition.set_aside needs labels, and the training images have none. Set it to 0.")
    aside = labelled_subset(labels, set_aside, seed, data.groups).numpy()
    pool = np.setdiff1d(seen_indices(data, withheld), aside)
    if (clients or 1) > len(pool):
        raise SetupError(f"clients={clients} for {len(pool)} training images: use fewer, or more images.")
    labels = data.train.labels.numpy()
    classes = data.classes or [str(label) for label in range(labels.max() + 1)]
    classes = classes if (labels >= 0).any() else []

    if numbers is None:
        parts = _by_site(data.sites, pool, clients, withheld)
    else:
        generator = rng(seed, "partition")
        units = Units(labels[pool], at(data.groups, pool))
        strata = labels[pool[units.heads]]
        if name != "iid" and (unlabelled := int((labels[pool] < 0).sum())):
            raise SetupError(
                f"partition={name} deals images by label, and {unlabelled} of the {len(pool)} training "
                "images have none. Use partition=iid, or partition=natural if they come from sites."
            )
        with _counting_groups(data, len(units), len(numbers), notes):
            if name == "iid":
                dealt = np.array_split(generator.permutation(len(units)), len(numbers))
            else:
                stocks = shuffled_classes(strata, generator)
                supply = {classes[strata[stock[0]]]: len(stock) for stock in stocks}
                if name == "classes":
                    quotas, remarks = _by_class(supply, len(numbers), per_client, allow_unused_classes)
                else:
                    quotas, remarks = _by_dirichlet(supply, len(numbers), alpha, min_size, sizes, generator)
                dealt = _deal(stocks, quotas)
                notes += remarks
        parts = {number: pool[units.members(part)] for number, part in zip(numbers, dealt, strict=True)}
    withheld |= {
        number: {"site": False, "train": parts.pop(number).tolist(), "test": []} for number in leaving
    }

    held = None
    if holdout:
        parts, held = hold_out(data, parts, holdout, rng(seed, "client holdout"))
    if labelled is not None:
        parts = keep_labelled(data, parts, labelled, seed, notes)
        held = held and [part[labels[part] >= 0] for part in held]
    counts = np.stack(
        [np.bincount(labels[part] + 1, minlength=len(classes) + 1)[1:] for part in parts.values()]
    )
    pairs = unseen_sets(data, withheld, holdout, labelled, personal, seed, notes)
    notes += cautions(data, withheld, parts, classes)
    return Partition(
        train=[data.train.subset(part) for part in parts.values()],
        holdout=None if held is None else [data.train.subset(part) for part in held],
        names=list(parts),
        classes=classes,
        counts=counts,
        assignment=list(parts.values()),
        holdout_assignment=held,
        set_aside=aside,
        notes=notes,
        test=by_site(without_unseen(data, withheld)),
        unseen=pairs or None,
        withheld=withheld or None,
    )


@contextmanager
def _counting_groups(data: ImageData, count: int, clients: int, notes: list[str]) -> Iterator[None]:
    """Say so, also in a refusal, if what is dealt is groups."""
    if data.groups is None:
        yield
        return
    if clients > count:
        raise SetupError(f"clients={clients} for {count} groups of images, which are dealt whole: use fewer.")
    notes.append(f"The {count} groups are dealt whole, so the partition counts groups in place of images.")
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{error} {notes[-1]}") from None


def _by_site(sites: list[Any] | None, pool: np.ndarray, clients: int | None, withheld: Withheld) -> Parts:
    if sites is None:
        raise SetupError(
            "partition=natural needs to know each image's site. Use data=folder with site folders "
            "(data.layout=site/class or data.layout=site), or data=manifest with a client column."
        )
    members: dict[str, list[int]] = {site: [] for site in sorted(set(sites))}
    if clients not in (None, len(members)):
        raise SetupError(
            f"clients={clients}, but partition=natural makes one client of each of the {len(members)} "
            f"sites. Set clients={len(members)}, which also overrides a preset's number, or leave clients unset."
        )
    for index in pool.tolist():
        members[sites[index]].append(index)
    members = {str(site): indices for site, indices in members.items() if str(site) not in withheld}
    if empty := [site for site, indices in members.items() if not indices]:
        raise SetupError(f"partition.set_aside takes every image of {listed(empty)}. Lower it.")
    return {site: np.array(indices) for site, indices in members.items()}


def _by_class(
    supply: dict[str, int], clients: int, per_client: int, allow_unused: bool
) -> tuple[np.ndarray, list[str]]:
    check_count("partition.per_client", per_client)
    check_flag("partition.allow_unused_classes", allow_unused)
    if per_client > len(supply):
        raise SetupError(
            f"partition.per_client={per_client} with {len(supply)} classes: use 1 to {len(supply)}."
        )
    turns = np.arange(clients * per_client)
    quotas = np.zeros((clients, len(supply)), dtype=np.int64)
    for column, (label, images) in enumerate(supply.items()):
        takers = turns[column :: len(supply)] // per_client
        if len(takers) > images:
            raise SetupError(
                f"Class {label} has {images} images for {len(takers)} clients. "
                "Lower clients or partition.per_client, or use partition=dirichlet."
            )
        quotas[takers, column] = _even(images, len(takers))
    if unused := list(supply)[len(turns) :]:
        fact = (
            f"{clients} clients of {per_client} classes leave {len(unused)} of {len(supply)} classes "
            f"({sum(supply[label] for label in unused)} images) unused: {listed(unused)}."
        )
        if not allow_unused:
            raise SetupError(
                f"{fact} Set partition.per_client={-(-len(supply) // clients)}, raise clients, "
                "or set partition.allow_unused_classes=true."
            )
        return quotas, [fact]
    if len(turns) % len(supply):
        return quotas, ["Some classes are shared among more clients than others, so client sizes differ."]
    return quotas, []


def _by_dirichlet(
    supply: dict[str, int],
    clients: int,
    alpha: float,
    min_size: int,
    sizes: str | Sequence[int] | None,
    generator: np.random.Generator,
) -> tuple[np.ndarray, list[str]]:
    check_positive("partition.alpha", alpha)
    check_count("partition.min_size", min_size)
    images = np.array(list(supply.values()))
    if sizes is None:
        return dirichlet.counts_by_class(images, clients, alpha, min_size, generator)
    if isinstance(sizes, str) and sizes == "equal":
        return dirichlet.counts_by_client(images, _even(images.sum(), clients), alpha, generator)
    if isinstance(sizes, str) or not isinstance(sizes, Sequence | np.ndarray):
        raise SetupError(f"partition.sizes={sizes!r}: use equal, or a list with a size for each client.")
    if len(sizes) != clients:
        raise SetupError(
            f"partition.sizes lists {len(sizes)} sizes for clients={clients}: give one for each."
        )
    for client, size in enumerate(sizes):
        check_count(f"partition.sizes[{client}]", size)
    wanted = np.array(list(sizes))
    if wanted.sum() > images.sum():
        raise SetupError(f"partition.sizes adds up to {wanted.sum()}, but there are {images.sum()} images.")
    return dirichlet.counts_by_client(images, wanted, alpha, generator)


def _even(total: int, parts: int) -> np.ndarray:
    return (total + np.arange(parts)[::-1]) // max(parts, 1)


def _deal(stocks: list[np.ndarray], quotas: np.ndarray) -> list[np.ndarray]:
    """Give each client its quota (clients, classes) from the front of each class's indices."""
    owners = np.concatenate([np.repeat(np.arange(len(quotas)), column) for column in quotas.T])
    dealt = np.concatenate([stock[:used] for stock, used in zip(stocks, quotas.sum(axis=0), strict=True)])
    return np.split(dealt[np.argsort(owners, kind="stable")], quotas.sum(axis=1).cumsum()[:-1])
