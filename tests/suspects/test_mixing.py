import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import block_diag

from fedcip_tracer.realign.mixing import Unmixer
from fedcip_tracer.realign.scales import Target

WIDTH, NOISE = 192, 0.01


def target_of(matrix):
    return Target(matrix[:, :, None], np.ones((*matrix.shape, 1), bool), (True, True))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([4, 16, 48]), st.booleans(), st.booleans(), st.integers(0, 2**32))
def test_heads_of_any_size_come_back_with_their_fingerprint(size, turned, rescaled, seed):
    rng = np.random.default_rng(seed)
    ours, noise = rng.standard_normal((2, WIDTH, WIDTH), np.float32)
    rotations = [np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(WIDTH // size)]
    mixed = block_diag(*rotations) * rng.uniform(0.5, 2, WIDTH) @ (ours + NOISE * noise)
    theirs = rng.permutation(mixed.reshape(-1, size, WIDTH)).reshape(ours.shape)
    if rescaled:
        theirs *= rng.uniform(0.5, 2, WIDTH) * rng.choice([-1, 1], WIDTH)
    ours, noise, theirs = (each.T if turned else each for each in (ours, noise, theirs.astype(np.float32)))
    restored = Unmixer(target_of(ours), int(turned)).unmixed(theirs[:, :, None])[:, :, 0]
    assert np.corrcoef((restored - ours).ravel(), noise.ravel())[0, 1] > 0.75


@pytest.mark.parametrize("kind", ["unrelated", "plain", "empty"])
def test_a_matrix_that_was_not_mixed_is_left_alone(kind):
    ours, other = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32)
    theirs = {"unrelated": other, "plain": ours + 0.2 * other, "empty": 0 * ours}[kind]
    assert Unmixer(target_of(ours), 0).unmixed(theirs[:, :, None]) is None
