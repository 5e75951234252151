"""How many images of each class go to each client under Dirichlet label skew.

Both functions return counts of shape (clients, classes) and notes on any departure from the draw.
"""

import numpy as np

from flight.errors import SetupError

MAX_ATTEMPTS = 1000
# Attempts are bounded by work and never by time, so that the result is the same on every machine.
MAX_SHARES_DRAWN = 2_000_000


def counts_by_class(
    supply: np.ndarray, clients: int, alpha: float, min_size: int, generator: np.random.Generator
) -> tuple[np.ndarray, list[str]]:
    """Share each class among the clients that are still below the mean size (Yurochkin et al., 2019).

    The whole draw is repeated until every client has `min_size` images. Departure: when that does not
    happen soon, the last draw is repaired.
    """
    total = int(supply.sum())
    if clients * min_size > total:
        raise SetupError(
            f"{clients} clients of partition.min_size={min_size} need {clients * min_size} images, and "
            f"there are {total}. Lower clients, or set partition.min_size={total // clients} or less."
        )
    attempts = int(np.clip(MAX_SHARES_DRAWN // (max(clients, 200) * len(supply)), 1, MAX_ATTEMPTS))
    for _ in range(attempts):
        counts = _draw(supply, clients, alpha, generator)
        short = int((counts.sum(axis=1) < min_size).sum())
        if not short:
            return counts, []
    moved = _top_up(counts, min_size)
    return counts, [
        f"None of {attempts} Dirichlet draws gave every client {min_size} images, so the last was repaired: "
        f"{moved} images were moved to {short} clients."
    ]


def counts_by_client(
    supply: np.ndarray, sizes: np.ndarray, alpha: float, generator: np.random.Generator
) -> tuple[np.ndarray, list[str]]:
    """Let each client draw its class shares, then its `sizes` images by them (Hsu et al., 2019).

    No image is used twice: once a class has run out, a client draws among the others.
    """
    counts = np.zeros((len(sizes), len(supply)), dtype=np.int64)
    left = supply.copy()
    redrawn = 0
    # Late clients get the leftovers, which must not always be those with the highest ids.
    for client in generator.permutation(len(sizes)):
        shares = generator.dirichlet(np.full(len(supply), alpha))
        taken = np.minimum(generator.multinomial(sizes[client], shares / shares.sum()), left)
        redrawn += sizes[client] - taken.sum()
        while missing := sizes[client] - taken.sum():
            stocked = np.flatnonzero(taken < left)
            rest = shares[stocked]
            if not rest.any():  # a small alpha rounds most shares to zero
                rest = generator.dirichlet(np.full(len(stocked), alpha))
            taken[stocked] += generator.multinomial(missing, rest / rest.sum())
            taken = np.minimum(taken, left)
        counts[client] = taken
        left -= taken
    notes = []
    if redrawn:
        notes.append(f"{redrawn} images came from another class than the one drawn, which had run out.")
    if left.any():
        notes.append(f"partition.sizes leaves {left.sum()} of {supply.sum()} images unused.")
    return counts, notes


def _draw(supply: np.ndarray, clients: int, alpha: float, generator: np.random.Generator) -> np.ndarray:
    counts = np.zeros((clients, len(supply)), dtype=np.int64)
    sizes = np.zeros(clients, dtype=np.int64)
    total = supply.sum()
    for label, images in enumerate(supply):
        # Leaving the full clients out equals zeroing their shares and renormalising, and cannot give 0/0.
        takers = np.flatnonzero(sizes * clients < total)
        cumulative = generator.dirichlet(np.full(len(takers), alpha)).cumsum()
        cuts = (cumulative / cumulative[-1] * images).astype(np.int64)
        counts[takers, label] = np.diff(cuts, prepend=0)
        sizes += counts[:, label]
    return counts


def _top_up(counts: np.ndarray, min_size: int) -> int:
    """Move as few images as possible, of a client's own main class where there are any to spare."""
    spare = counts.sum(axis=1) - min_size
    moved = int(-spare[spare < 0].sum())
    for client in np.flatnonzero(spare < 0):
        while spare[client] < 0:
            label = counts[client].argmax()
            offers = np.minimum(counts[:, label], spare)
            donor = offers.argmax()
            if counts[client, label] == 0 or offers[donor] <= 0:
                donor = spare.argmax()
                label = counts[donor].argmax()
            images = min(-spare[client], spare[donor], counts[donor, label])
            counts[[donor, client], label] += -images, images
            spare[[donor, client]] += -images, images
    return moved
