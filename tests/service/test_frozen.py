"""Stores, a bundle and a disclosure as earlier versions wrote them. Never make these files again.

They are of a throwaway federation of four members, whose model fits in one ciphertext.
"""

import shutil
from pathlib import Path

import pytest

from fedcip_tracer.bundle.arbiter import verify
from harness.service import in_thread, ok
from tests.service.test_cases import forget_measurements

FROZEN = Path(__file__).parents[1] / "frozen" / "service"


@pytest.fixture(params=["cached", "measured anew"])
def serving(request, tmp_path):
    def serve(sample):
        store = shutil.copytree(FROZEN / sample, tmp_path / "store")
        if request.param != "cached":
            forget_measurements(store)
        return in_thread(FROZEN / "owner", store)

    return serve


def test_a_store_of_the_first_version_still_serves(serving):
    with serving("store") as tracer:
        assert ok(tracer.get("/api/log"))[-1]["request"] == "POST /api/cases"
        case = tracer.case(1)
    assert (case["title"], case["report"]["accused"]) == ("Forum leaks", ["client-02"])
    assert [[event["note"] for event in file["events"]] for file in case["files"]] == [
        ["a forum"],
        ["a shared drive", "never left the member"],
    ]


def test_a_store_of_the_second_version_still_serves_a_suspect_in_shards(serving):
    with serving("store-2") as tracer:
        case = tracer.case(2)
    assert (case["title"], case["report"]["accused"]) == ("Shards on a hub", ["client-02"])


def test_a_bundle_of_the_first_version_still_names_its_leaker():
    """A later release may word and score differently. It must read everything, and find the same."""
    commitment = (FROZEN / "commitment").read_text()
    suspects = FROZEN.glob("store/suspects/*/0000")
    ruling = verify(FROZEN / "evidence.zip", suspects, FROZEN / "disclosure.safetensors", [commitment])
    assert ruling.report.accused == ("client-02",) and len(ruling.withdrawn) == 1
    assert ruling.confirmed, ruling.differences
