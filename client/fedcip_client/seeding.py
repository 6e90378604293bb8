"""Puts the generators that models and training loops draw from into states that nobody can guess."""

import random

import numpy as np
import torch

from fedcip_common.randomness import source

WORDS = 624
"""The state of a Mersenne Twister, in words of 32 bits."""


def seed_torch(secret: random.Random) -> None:
    """The CPU's generator takes a seed of 32 bits, and all of those can be tried. So its state is filled."""
    torch.manual_seed(secret.getrandbits(63))
    state, words = torch.get_rng_state(), np.frombuffer(secret.randbytes(4 * WORDS), np.uint32)
    header = 24  # The seed, two flags and an index come before the words, which are 64 bits wide.
    state[header : header + 8 * WORDS].view(torch.int64).copy_(torch.from_numpy(words.astype(np.int64)))
    torch.set_rng_state(state)


def seed_all() -> None:
    """Before each round, since the user's code may have set a fixed seed for its model or its data."""
    seed_torch(secret := source("training"))
    np.random.seed(np.frombuffer(secret.randbytes(4 * WORDS), np.uint32))
    random.seed(secret.getrandbits(256))
