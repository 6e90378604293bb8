import numpy as np
import pytest

from fedcip_common.ciphertext import Ciphertext
from fedcip_common.ckks_public import Sum, add_plain
from fedcip_common.ckks_secret import CkksKey, OffGridError
from fedcip_common.layout import BLOCK, GRID_BITS, VALUE_BITS

LIMIT = 2 ** (GRID_BITS + VALUE_BITS)


@pytest.fixture(scope="module")
def key():
    return CkksKey.generate()


@pytest.mark.parametrize("seed", range(8))
def test_sums_are_exact_at_any_size_and_magnitude(key, seed):
    rng = np.random.default_rng(seed)
    size, largest = int(rng.integers(1, 3 * BLOCK)), int(2 ** rng.uniform(1, 32))
    grids = rng.integers(-largest, largest, (6, size))
    total = Sum(key.encrypt(grids[0]))
    for grid in grids[1:]:
        total.add(Ciphertext.from_parts(key.encrypt(grid).parts()))
    assert np.array_equal(key.decrypt(total.result(), size), grids.sum(0))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_block_full_of_the_largest_values_survives_with_room_for_a_fingerprint(key, sign):
    grid = np.full(BLOCK, sign * LIMIT)
    assert np.array_equal(key.decrypt(add_plain(key.encrypt(grid), {0: grid // 2}), BLOCK), grid + grid // 2)


def test_sums_stay_exact_after_thousands_of_additions(key):
    total, expected = Sum(key.encrypt(np.zeros(BLOCK, np.int64))), np.zeros(BLOCK, np.int64)
    rng = np.random.default_rng(0)
    for _ in range(2000):
        grid = rng.integers(-(2**24), 2**24, BLOCK)
        total.add(key.encrypt(grid))
        expected += grid
    assert np.array_equal(key.decrypt(total.result(), BLOCK), expected)


def test_bytes_a_parameter(key):
    size = 20 * BLOCK
    upload = key.encrypt(np.arange(size))
    assert upload.size / size <= 8.5
    assert Sum(upload).result().size / size <= 16.5


def test_an_upload_that_breaks_halfway_leaves_the_sum_as_it_was(key):
    grid = np.arange(3 * BLOCK)
    total, upload = Sum(key.encrypt(grid)), key.encrypt(grid)
    for broken in (upload.replaced({2: upload.blocks[2][:-9]}), Ciphertext.of(upload.blocks[:2])):
        with pytest.raises(ValueError):
            total.add(broken)
        assert np.array_equal(key.decrypt(total.result(), grid.size), grid)


def test_another_key_decrypts_off_the_grid(key):
    with pytest.raises(OffGridError):
        CkksKey.generate().decrypt(key.encrypt(np.arange(10)), 10)


def test_no_two_encryptions_are_alike(key):
    upload = key.encrypt(np.zeros(4 * BLOCK, np.int64))
    assert len({*upload.block_digests, *key.encrypt(np.zeros(BLOCK, np.int64)).block_digests}) == 5
