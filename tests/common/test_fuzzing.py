"""Damaged uploads, checkpoints and ledgers are refused, and cost no memory."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedcip_common.ckks import public
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.seal import fields_of
from fedcip_common.ckks.secret import CkksKey
from harness.fuzzing import compressed


def test_every_damaged_input_is_refused_or_sound_under_a_cap_on_memory():
    command = [sys.executable, "-m", "benchmarks.fuzz", "--uploads", "1500", "--files", "300"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    resident = results.pop("resident MiB")
    assert resident[-1] < resident[1] + 8 and all(each["refused"] > 200 for each in results.values())


def test_seal_never_sees_a_count_that_is_not_ours(monkeypatch):
    block = CkksKey.generate().encrypt(np.arange(5)).blocks[0]
    fields = bytearray(fields_of(block))
    fields[33:41], fields[89:97] = struct.pack("<Q", 0), struct.pack("<Q", 25_000_000)
    monkeypatch.setattr("fedcip_common.ckks.seal.load", None)
    for length in (100, len(fields)):
        with pytest.raises(ValueError, match="not a ciphertext of this scheme"):
            public.load_block(compressed(block, fields[:length]))


def test_a_part_of_countless_tiny_blocks_is_refused_at_once():
    with pytest.raises(ValueError, match="over 11 blocks"):
        Ciphertext.from_parts([b"\x01\0\0\0x" * 1_000_000])
