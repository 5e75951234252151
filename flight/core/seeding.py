"""Randomness derived from (seed, purpose, numbers). No generator state is ever saved or shared."""

import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def _sequence(seed: int, purpose: str, numbers: tuple[int, ...]) -> np.random.SeedSequence:
    # As plain entropy, [1, 2] and [1, 2, 0] would collide; spawn keys do not.
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *numbers))


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """A 32-bit seed, which is all that torch's CPU generator reads."""
    return int(_sequence(seed, purpose, numbers).generate_state(1)[0])


def rng(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose, numbers))


def seed_globals(seed: int, device: torch.device = CPU) -> None:
    """Seed the generators that dropout, augmentation and users' data sets draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def reseed(generators: Iterable[Any], seed: int, purpose: str) -> None:
    """Give each of a user's own generators a new stream."""
    for index, generator in enumerate(generators):
        own = derive(seed, purpose, index)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def get_states(device: torch.device = CPU) -> list[Any]:
    """Where the global generators are, for `set_states`: Python's, NumPy's, torch's and a GPU's."""
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    own += [torch.mps.get_rng_state()] if device.type == "mps" else []
    return [random.getstate(), np.random.get_state(), torch.default_generator.get_state(), *own]


def set_states(states: list[Any], device: torch.device = CPU) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.default_generator.set_state(states[2])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[3], device)
    elif device.type == "mps":
        torch.mps.set_rng_state(states[3])


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators for a block, then put them back as they were."""
    states = get_states(device)
    seed_globals(seed, device)
    try:
        yield
    finally:
        set_states(states, device)
