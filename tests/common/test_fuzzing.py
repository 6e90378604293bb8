"""Damaged uploads, checkpoints and ledgers are refused, and cost no memory."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedcip_common.ckks import public, seal
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.secret import CkksKey
from fedcip_common.model.layout import blocks_of


def test_every_damaged_input_is_refused_or_sound_under_a_cap_on_memory():
    command = [sys.executable, "-m", "benchmarks.fuzz", "--uploads", "1500", "--files", "300"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    resident = results.pop("resident MiB")
    assert resident[-1] < resident[1] + 8 and all(each["refused"] > 200 for each in results.values())


def test_seal_never_sees_a_block_that_it_saved_itself_from_a_member():
    """Its loader allocates whatever the counts in such a block ask for."""
    saved = seal.save(public.load_block(next(CkksKey.generate().encrypt(np.arange(5), blocks_of(5)))))
    with pytest.raises(ValueError, match="not a ciphertext of this scheme"):
        public.check_upload(Ciphertext.of([saved]), 1)


def test_a_parcel_of_countless_tiny_blocks_is_refused_at_once():
    with pytest.raises(ValueError, match="cut short"):
        public.check_upload(Ciphertext(b"\x01\0\0\0x" * 1_000_000), 1)
