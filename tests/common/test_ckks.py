import numpy as np
import pytest
from tenseal import sealapi

from fedcip_client.updates import change_in_steps
from fedcip_common.ckks import compact, pool, seal
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.packing import DEGREE, PRIMES, SCALE, capacity, pack, times_scale
from fedcip_common.ckks.public import (
    check_upload,
    context,
    evaluator,
    load_block,
    plaintext_of,
    plus,
    save_block,
    summed,
)
from fedcip_common.ckks.secret import CkksKey, GarbageError
from fedcip_common.config.models import MAX_ADDITIONS
from fedcip_common.model.layout import BLOCK, NARROW_BLOCK, REMAINDER_BITS, Layout, Tensor, blocks_of
from tests.support.models import as_flat
from tests.support.tampering import encrypted, replaced

either_lanes = pytest.mark.parametrize(("size", "most"), [(BLOCK, capacity(2)), (NARROW_BLOCK, capacity(3))])
LAYOUT = Layout(
    tensors=(
        Tensor(name="weight", shape=(300, 400), role="carrier"),
        Tensor(name="variance", shape=(500,), role="statistic", exponent=10, wide=True),
    )
)


@pytest.fixture(scope="module")
def key():
    return CkksKey.generate()


def decrypted(key, ciphertext, size, narrow=0, cores=1):
    return key.decrypt(ciphertext, blocks_of(size, narrow), cores)


def sum_of(key, *arrays, narrow=0, cores=1):
    total = Ciphertext.of(summed([encrypted(key, steps, narrow) for steps in arrays], cores))
    return decrypted(key, total, arrays[0].size, narrow)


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
    narrow, size = np.sort(rng.integers(1, 4 * NARROW_BLOCK, 2)).tolist()
    arrays = rng.integers(-(largest := int(2 ** rng.uniform(1, 26))), largest, (6, size))
    arrays[:, :narrow] >>= 10
    assert np.array_equal(sum_of(key, *arrays, narrow=narrow), arrays.sum(0))


@pytest.fixture
def eager_helpers(monkeypatch):
    monkeypatch.setattr(pool, "LEAST_JOBS", 1)


@pytest.mark.parametrize("blocks", [3, 5, 8])
def test_helper_processes_give_the_same_sums_and_use_fresh_randomness(key, eager_helpers, blocks):
    steps = np.random.default_rng(blocks).integers(-(2**27), 2**27, blocks * BLOCK - 7)
    assert np.array_equal(decrypted(key, encrypted(key, steps, cores=3), steps.size), steps)
    assert np.array_equal(decrypted(key, encrypted(key, steps), steps.size, cores=3), steps)
    assert np.array_equal(sum_of(key, steps, steps, cores=3), 2 * steps)
    assert len(set(map(bytes, encrypted(key, np.zeros_like(steps), cores=3).blocks))) == blocks


def test_a_fault_in_a_helper_is_the_callers_and_spoils_no_later_call(key, eager_helpers):
    steps, stranger = np.arange(6 * BLOCK), CkksKey.generate()
    upload = encrypted(key, steps)
    with pytest.raises(GarbageError):
        decrypted(key, replaced(upload, 2, encrypted(stranger, steps[:1]).blocks[0]), steps.size, cores=3)
    assert np.array_equal(decrypted(key, upload, steps.size, cores=2), steps)
    assert pool._idle
    for helper in pool._idle:
        helper.end()
    assert np.array_equal(decrypted(stranger, encrypted(stranger, steps, cores=2), steps.size), steps)


def test_the_product_with_the_scale_is_that_of_whole_numbers():
    primes = np.array(PRIMES)[:, None]
    edges = np.array([0, 1, 2**44 - 1, 2**44, -1, -2, -(2**44), 2**60 - 2**44 - 1]) % primes
    rows = np.hstack([edges, np.random.default_rng(0).integers(0, primes, (3, 1000))])
    assert np.array_equal(times_scale(rows), rows.astype(object) * SCALE % primes.astype(object))


@either_lanes
def test_any_neighbours_among_the_extremes_come_back(key, size, most):
    steps = np.random.default_rng(0).choice([-most, -1, 0, 1, most], 2 * size)
    for each in (steps, np.zeros_like(steps)):
        assert np.array_equal(sum_of(key, each, narrow=2 * size * (size > BLOCK)), each)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_block_full_of_the_largest_values_survives_with_room_for_a_fingerprint(key, sign, narrow):
    tensor = Tensor(name="weight", shape=(NARROW_BLOCK if narrow else BLOCK,), role="carrier", narrow=narrow)
    steps = np.full(tensor.size, sign * int(tensor.limit / tensor.step))
    original = encrypted(key, steps, tensor.size)
    for added in (3 * steps // 4, -steps // 4):
        found = decrypted(key, Ciphertext.of(plus(original, [(0, added)])), tensor.size, tensor.size)
        assert np.array_equal(found, steps + added)


@either_lanes
@pytest.mark.parametrize("seed", range(12))
def test_a_sum_that_overflows_is_never_decrypted(key, seed, size, most):
    rng, steps = np.random.default_rng(seed), np.zeros(size, np.int64)
    count = (1, 2, size)[seed % 3]
    steps[rng.permutation(size)[:count]] = np.resize([most, -most], count) * rng.choice([1, -1])
    with pytest.raises(GarbageError):
        sum_of(key, steps, steps, narrow=size)


@either_lanes
def test_a_value_that_does_not_fit_is_never_encrypted(key, size, most):
    for value in (most + 1, -most - 1, -(2**63)):
        with pytest.raises(OverflowError):
            encrypted(key, np.append(np.zeros(size - 1, np.int64), value), size)


def test_sums_stay_exact_after_hundreds_of_additions(key):
    arrays = np.random.default_rng(0).integers(-(2**20), 2**20, (200, 1000))
    assert np.array_equal(sum_of(key, *arrays), arrays.sum(0))


def test_sums_stay_exact_under_three_times_the_noise_of_the_most_additions(key):
    """Independent noise grows with the root of the count. One upload's, repeated, grows with the count."""
    steps = np.random.default_rng(0).integers(-(2**16), 2**16, BLOCK)
    upload, times = encrypted(key, steps), 1500
    assert times > 3 * MAX_ADDITIONS**0.5 and 21 * times < SCALE / 2  # SEAL's noise is at most 21.
    total, block = load_block(upload.blocks[0]), load_block(upload.blocks[0])
    for _ in range(times - 1):
        evaluator().add_inplace(total, block)
    assert np.array_equal(decrypted(key, Ciphertext.of([save_block(total)]), BLOCK), times * steps)


@pytest.mark.parametrize(("size", "most"), [(BLOCK, 4.2), (NARROW_BLOCK, 2.8)])
def test_bytes_a_value(key, size, most):
    upload = encrypted(key, np.arange(size), size)
    assert upload.size / size <= most and Ciphertext.of(summed([upload])).size / size <= 2 * most


def test_only_a_whole_fresh_upload_passes_the_check(key):
    check_upload(upload := encrypted(key, np.arange(3 * BLOCK)), 3)
    last = bytes(upload.blocks[2])
    blocks = (last[:-9], b"x", b"\xff" * 8 + last[8:], save_block(load_block(last)), key.serialised)
    for broken in (*(replaced(upload, 2, each) for each in blocks), Ciphertext.of(upload.blocks[:2])):
        with pytest.raises(ValueError):
            check_upload(broken, 3)


def test_another_key_decrypts_off_the_grid(key):
    with pytest.raises(GarbageError):
        decrypted(CkksKey.generate(), encrypted(key, np.arange(10)), 10)


@pytest.mark.parametrize("row", range(8))
def test_one_flipped_bit_in_any_polynomial_and_prime_decrypts_off_the_grid(key, row):
    (whole,) = summed([encrypted(key, np.arange(10))])
    for index in (0, DEGREE - 1, int(np.random.default_rng(row).integers(DEGREE))):
        block = compact.read(whole)
        block.polynomials[*divmod(row, 4), index] ^= 1
        with pytest.raises(GarbageError):
            decrypted(key, Ciphertext.of([compact.write(block)]), 10)


def test_an_addition_changes_only_its_own_blocks(key):
    before = encrypted(key, np.zeros(4 * BLOCK, np.int64))
    after = Ciphertext.of(plus(before, [(1, np.ones(BLOCK, np.int32)), (2, np.full(BLOCK, 2))]))
    assert np.array_equal(decrypted(key, after, 4 * BLOCK), np.repeat([0, 1, 2, 0], BLOCK))
    assert (after.blocks[0], after.blocks[3]) == (before.blocks[0], before.blocks[3])


@either_lanes
@pytest.mark.parametrize("seed", range(4))
def test_the_compact_form_and_its_addition_are_seals_own_bit_for_bit(key, seed, size, most):
    values, added = np.random.default_rng(seed).integers(-most, most, (2, size))
    seeded = seal.save(key._encryptor.encrypt_symmetric(plaintext_of(pack(values))))
    theirs = seal.load(sealapi.Ciphertext(), context(), seeded)
    forms = [compact.write(seal.block_of(each)) for each in (seeded, seal.save(theirs))]
    assert [seal.save(load_block(each)) for each in forms] == [seal.save(theirs)] * 2
    evaluator().add_plain_inplace(theirs, plaintext_of(pack(added)))
    for each in forms:
        assert seal.save(load_block(compact.plus_plaintext(each, pack(added)))) == seal.save(theirs)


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
    result = LAYOUT.from_steps(sum_of(key, LAYOUT.to_steps(before), *updates))
    assert result["variance"] == pytest.approx(after["variance"], rel=1e-6, abs=1.2e-6)
    assert not result["weight"].any()
    largest = np.abs(updates[0][LAYOUT.remainders["variance"]]).max()
    assert largest <= 2 ** (REMAINDER_BITS - 1) <= capacity(2) / (MAX_ADDITIONS + 1)
