import numpy as np
import pytest
from tenseal import sealapi

from fedcip_client.updates import change_in_steps
from fedcip_common.ckks import pool
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.packing import CAPACITY, DEGREE, PRIMES, SCALE, times_scale
from fedcip_common.ckks.public import Sum, context, evaluator, load_block, plus
from fedcip_common.ckks.seal import fields_of, framed, load, save
from fedcip_common.ckks.secret import CkksKey, GarbageError
from fedcip_common.config.models import MAX_ADDITIONS
from fedcip_common.model.layout import BLOCK, FRACTION_BITS, REMAINDER_BITS, VALUE_BITS, Layout, Tensor
from tests.support.models import as_flat
from tests.support.tampering import replaced

LIMIT = 2 ** (FRACTION_BITS + VALUE_BITS)
LAYOUT = Layout(
    tensors=(
        Tensor(name="weight", shape=(300, 400), role="carrier"),
        Tensor(name="variance", shape=(500,), role="statistic", exponent=10, wide=True),
    )
)


@pytest.fixture(scope="module")
def key():
    return CkksKey.generate()


def summed(key, *arrays):
    total = Sum(key.encrypt(arrays[0]))
    for steps in arrays[1:]:
        total.add(Ciphertext.from_parts(key.encrypt(steps).parts))
    return key.decrypt(total.result(), arrays[0].size)


def change(layout, before, after, share, rng):
    return change_in_steps(layout, as_flat(before), as_flat(after), share, rng).numpy()


def test_the_parameters_give_128_bits_of_security():
    parameters = context().key_context_data()
    assert parameters.qualifiers().sec_level == sealapi.SEC_LEVEL_TYPE.TC128
    assert (parameters.parms().poly_modulus_degree(), parameters.total_coeff_modulus_bit_count()) == (
        8192,
        213,
    )


@pytest.mark.parametrize("seed", range(8))
def test_sums_are_exact_at_any_size_and_magnitude(key, seed):
    rng = np.random.default_rng(seed)
    size, largest = int(rng.integers(1, 4 * BLOCK)), int(2 ** rng.uniform(1, 26))
    arrays = rng.integers(-largest, largest, (6, size))
    assert np.array_equal(summed(key, *arrays), arrays.sum(0))


@pytest.fixture
def eager_helpers(monkeypatch):
    monkeypatch.setattr(pool, "LEAST_JOBS", 1)


@pytest.mark.parametrize("blocks", [3, 5, 8])
def test_helper_processes_give_the_same_sums_and_use_fresh_randomness(key, eager_helpers, blocks):
    steps = np.random.default_rng(blocks).integers(-CAPACITY, CAPACITY, blocks * BLOCK - 7)
    assert np.array_equal(key.decrypt(key.encrypt(steps, cores=3), steps.size), steps)
    assert np.array_equal(key.decrypt(key.encrypt(steps), steps.size, cores=3), steps)
    assert len(set(key.encrypt(np.zeros_like(steps), cores=3).block_digests)) == blocks


def test_a_fault_in_a_helper_is_the_callers_and_spoils_no_later_call(key, eager_helpers):
    steps, stranger = np.arange(6 * BLOCK), CkksKey.generate()
    upload = key.encrypt(steps)
    with pytest.raises(GarbageError):
        key.decrypt(replaced(upload, 2, stranger.encrypt(steps[:1]).blocks[0]), steps.size, cores=3)
    assert np.array_equal(key.decrypt(upload, steps.size, cores=2), steps)
    assert pool._idle
    for helper in pool._idle:
        helper.end()
    assert np.array_equal(stranger.decrypt(stranger.encrypt(steps, cores=2), steps.size), steps)


def test_the_product_with_the_scale_is_that_of_whole_numbers():
    primes = np.array(PRIMES)[:, None]
    edges = np.array([0, 1, 2**44 - 1, 2**44, -1, -2, -(2**44), 2**60 - 2**44 - 1]) % primes
    rows = np.hstack([edges, np.random.default_rng(0).integers(0, primes, (3, 1000))])
    assert np.array_equal(times_scale(rows), rows.astype(object) * SCALE % primes.astype(object))


def test_any_neighbours_among_the_extremes_come_back(key):
    steps = np.random.default_rng(0).choice([-CAPACITY, -1, 0, 1, CAPACITY], 2 * BLOCK)
    for each in (steps, np.zeros_like(steps)):
        assert np.array_equal(summed(key, each), each)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_block_full_of_the_largest_values_survives_with_room_for_a_fingerprint(key, sign):
    steps = np.full(BLOCK, sign * LIMIT)
    original = key.encrypt(steps)
    for added in (steps // 2, -steps // 4):
        assert np.array_equal(key.decrypt(plus(original, [(0, added)]), BLOCK), steps + added)


@pytest.mark.parametrize("seed", range(12))
def test_a_sum_that_overflows_is_never_decrypted(key, seed):
    rng, steps = np.random.default_rng(seed), np.zeros(BLOCK, np.int64)
    count = (1, 2, BLOCK)[seed % 3]
    steps[rng.permutation(BLOCK)[:count]] = np.resize([CAPACITY, -CAPACITY], count) * rng.choice([1, -1])
    with pytest.raises(GarbageError):
        summed(key, steps, steps)


def test_a_value_that_does_not_fit_is_never_encrypted(key):
    for value in (CAPACITY + 1, -CAPACITY - 1, -(2**63)):
        with pytest.raises(OverflowError):
            key.encrypt(np.array([0, value]))


def test_sums_stay_exact_after_hundreds_of_additions(key):
    arrays = np.random.default_rng(0).integers(-(2**20), 2**20, (200, 1000))
    assert np.array_equal(summed(key, *arrays), arrays.sum(0))


def test_sums_stay_exact_under_three_times_the_noise_of_the_most_additions(key):
    """Independent noise grows with the root of the count. One upload's, repeated, grows with the count."""
    steps = np.random.default_rng(0).integers(-(2**16), 2**16, BLOCK)
    upload, times = key.encrypt(steps), 1500
    assert times > 3 * MAX_ADDITIONS**0.5 and 21 * times < SCALE / 2  # SEAL's noise is at most 21.
    total, block = load_block(upload.blocks[0]), load_block(upload.blocks[0])
    for _ in range(times - 1):
        evaluator().add_inplace(total, block)
    assert np.array_equal(key.decrypt(Ciphertext.of([save(total)]), BLOCK), times * steps)


def test_bytes_a_parameter(key):
    size = 3 * BLOCK
    upload = key.encrypt(np.arange(size))
    assert upload.size / size <= 4.5
    assert Sum(upload).result().size / size <= 9


def test_an_upload_that_breaks_halfway_leaves_the_sum_as_it_was(key):
    steps = np.arange(3 * BLOCK)
    total, upload = Sum(key.encrypt(steps)), key.encrypt(steps)
    rescaled = load_block(upload.blocks[2])
    evaluator().mod_switch_to_next_inplace(rescaled)
    blocks = (upload.blocks[2][:-9], b"x", bytes(99), save(rescaled), key.serialised)
    for broken in (*(replaced(upload, 2, each) for each in blocks), Ciphertext.of(upload.blocks[:2])):
        with pytest.raises(ValueError):
            total.add(broken)
        assert np.array_equal(key.decrypt(total.result(), steps.size), steps)


def test_another_key_decrypts_off_the_grid(key):
    with pytest.raises(GarbageError):
        CkksKey.generate().decrypt(key.encrypt(np.arange(10)), 10)


@pytest.mark.parametrize("row", range(8))
def test_one_flipped_bit_in_any_polynomial_and_prime_decrypts_off_the_grid(key, row):
    fields = bytes(fields_of(Sum(key.encrypt(np.arange(10))).result().blocks[0]))
    for index in (0, DEGREE - 1, int(np.random.default_rng(row).integers(DEGREE))):
        broken, start = bytearray(fields), len(fields) - 8 * (DEGREE * (8 - row) - index)
        broken[start] ^= 1
        block = load(sealapi.Ciphertext(), context(), *framed(broken))
        with pytest.raises(GarbageError):
            key.decrypt(Ciphertext.of([save(block)]), 10)


def test_no_two_encryptions_are_alike(key):
    upload = key.encrypt(np.zeros(4 * BLOCK, np.int64))
    assert len({*upload.block_digests, *key.encrypt(np.zeros(BLOCK, np.int64)).block_digests}) == 5


def test_an_addition_changes_only_its_own_blocks(key):
    before = key.encrypt(np.zeros(4 * BLOCK, np.int64))
    after = plus(before, [(1, np.ones(BLOCK, np.int32)), (2, np.full(BLOCK, 2))])
    assert np.array_equal(key.decrypt(after, 4 * BLOCK), np.repeat([0, 1, 2, 0], BLOCK))
    assert (after.blocks[0], after.blocks[3]) == (before.blocks[0], before.blocks[3])


def test_updates_far_below_a_step_add_up_in_a_cohort_of_a_thousand():
    rng, step = np.random.default_rng(0), LAYOUT.tensors[0].step
    layout = Layout(tensors=(Tensor(name="weight", shape=(2, 2000), role="carrier"),))
    before = {"weight": rng.normal(0, 0.03, (2, 2000)).astype("f4")}
    after = {"weight": before["weight"] + np.float32([[2e-5], [-1e-4]])}
    total = layout.from_steps(sum(change(layout, before, after, 1e-3, rng) for _ in range(1000)))
    assert total["weight"].mean(1) == pytest.approx([2e-5, -1e-4], rel=0.02)
    assert total["weight"].std(1).max() < 1000**0.5 * step / 2


def test_a_wide_tensor_holds_large_and_small_statistics_through_the_most_additions(key):
    rng, weight = np.random.default_rng(0), np.zeros((300, 400), "f4")
    before = {"weight": weight, "variance": np.geomspace(1e-5, 2e5, 500, dtype="f4")}
    after = {"weight": weight, "variance": before["variance"][::-1].copy()}
    updates = [change(LAYOUT, before, after, 0.25, rng) for _ in range(4)]
    result = LAYOUT.from_steps(summed(key, LAYOUT.to_steps(before), *updates))
    assert result["variance"] == pytest.approx(after["variance"], rel=1e-6, abs=1.2e-6)
    assert not result["weight"].any()
    largest = np.abs(updates[0][LAYOUT.remainders["variance"]]).max()
    assert largest <= 2 ** (REMAINDER_BITS - 1) <= CAPACITY / (MAX_ADDITIONS + 1)
