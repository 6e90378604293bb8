"""Known answers. If one of these changes, leaks from earlier runs can no longer be traced."""

import hashlib
import hmac

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from fedcip_common.config.models import Watermark
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.model.layout import BLOCK, Layout, Tensor
from fedcip_common.watermark.fingerprints import Fingerprints, Pattern
from fedcip_common.watermark.marks import chance, mark_bits, plan_marks, regions

KEY = bytes(range(32))
LAYOUT = Layout(
    tensors=(
        Tensor(name="stem", shape=(5000,), role="parameter"),
        Tensor(name="a", shape=(1000, 1200), role="carrier"),
        Tensor(name="bias", shape=(77,), role="parameter"),
        Tensor(name="b", shape=(300, 500), role="carrier", exponent=1),
    )
)


def fingerprint(array):
    return hashlib.sha256(np.asarray(array).astype("<i8").tobytes()).hexdigest()[:16]


def test_keys_are_hkdf_of_their_labels():
    assert keys.derive(KEY, "marks", "é", 7) == hmac.digest(
        KEY, b'["fedcip/1", "marks", "\\u00e9", 7]\x01', "sha256"
    )


def test_the_stream_is_aes_256_in_counter_mode():
    assert keys.stream(bytes(32), 16).tobytes().hex() == "dc95c078a2408989ad48a21492842087"


def test_known_answers():
    secret, patterns = keys.AuditSecret(KEY), Fingerprints(KEY, LAYOUT)
    assert {
        "commitment": secret.commitment(bytes(32)).hex()[:16],
        "regions": fingerprint(regions(secret.region_key, LAYOUT, 64, 10)),
        "bits": fingerprint(mark_bits(secret.mark_key("client-00"), 64, range(1, 6))),
        "blocks": fingerprint([run.start for run in patterns.segments]),
        "training": fingerprint(keys.stream(patterns.coarse_key(Pattern("client-00", 3)), patterns.size)),
        "final": fingerprint([block for _, block in patterns.blocks(Pattern("client-00"), (-20, -12))]),
    } == {
        "commitment": "18212fded783f9d0",
        "regions": "0875251e2c86999a",
        "bits": "6238bd3651cfe041",
        "blocks": "d3f518a1b17cf853",
        "training": "792e59b1731330e6",
        "final": "7039e5a65f63579c",
    }


def test_regions_lie_in_carriers_never_overlap_and_do_not_move_when_members_join():
    positions = regions(KEY, LAYOUT, 128, 400)
    assert np.unique(positions).size == positions.size
    assert sum(inside.sum() for _, inside, _ in LAYOUT.locate(positions)) == positions.size
    assert np.array_equal(regions(KEY, LAYOUT, 128, 7), positions[:7])


@given(st.integers(0, 100), st.integers(0, 100))
def test_a_stream_can_be_entered_anywhere(start, length):
    assert np.array_equal(keys.stream(KEY, length, start), keys.stream(KEY, 200)[start : start + length])


@pytest.mark.parametrize(("most_blocks", "covered"), [(22, 22), (None, len(LAYOUT.blocks))])
def test_a_pattern_has_the_asked_strength_and_touches_only_carriers(most_blocks, covered):
    patterns = Fingerprints(KEY, Layout(tensors=LAYOUT.tensors, most_blocks=most_blocks))
    blocks, steps = (
        dict(patterns.blocks(Pattern("a"), (-16, -8))),
        np.zeros(len(LAYOUT.blocks) * BLOCK, np.int64),
    )
    for number, values in blocks.items():
        steps[number * BLOCK : (number + 1) * BLOCK] = values
    added = LAYOUT.from_steps(steps)
    assert len(blocks) == covered
    assert not added["stem"].any() and not added["bias"].any()
    for name, rms in (("a", 2**-4), ("b", 2**-2)):
        assert added[name][added[name] != 0].std() == pytest.approx(0.2 * rms, rel=0.01)
    under = np.concatenate([steps[each.start : each.stop] for each in patterns.segments])
    assert np.corrcoef(under, keys.stream(patterns.coarse_key(Pattern("a")), patterns.size))[0, 1] > 0.7


@pytest.mark.parametrize(("matches", "read"), [(0, 0), (0, 9), (40, 48), (48, 48), (100, 128), (600, 1000)])
def test_chance_is_the_binomial_tail(matches, read):
    assert chance(matches, read) == pytest.approx(binom.sf(matches - 1, read, 0.5), rel=1e-9, abs=0)


def test_bits_suit_the_number_of_clients():
    assert [plan_marks(2**21, clients, 11, Watermark()).bits for clients in (10, 100, 1000)] == [128, 64, 48]


def test_a_model_gets_the_bits_that_it_can_afford_or_none():
    plans = [plan_marks(size, 10, 11, Watermark()) for size in (200_000, 51_200, 20_000, 19_000, 0)]
    assert [each.bits for each in plans] == [128, 128, 50, 0, 0]
    assert [round(each.strength, 1) for each in plans[:3]] == [2, 1, 1]
    assert plan_marks(10_000, 10, 11, Watermark(fingerprint=False)).bits == 128


def test_a_sensitive_model_gets_fewer_bits_or_none_unless_it_asks():
    assert [plan_marks(400_000, 6, 3, Watermark(), each).bits for each in (0.3, 2, 12)] == [128, 66, 0]
    assert plan_marks(400_000, 6, 3, Watermark(bits=128), 12).bits == 128


def test_regions_too_small_for_the_bound_or_too_many_for_the_model_are_refused():
    with pytest.raises(InputError, match="Use at least 33"):
        plan_marks(196_800, 10, 11, Watermark(bits=16))
    for asked in (Watermark(bits=40), Watermark(alpha=0.05, beta=0.5)):
        with pytest.raises(InputError, match="1,000 weights that can carry marks"):
            plan_marks(1000, 10, 11, asked)
