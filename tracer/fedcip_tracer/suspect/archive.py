"""Checks zip archives, which both npz and PyTorch files are, and reads npz."""

import zipfile
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.stored import Array


def inspect(path: Path) -> tuple[str, int]:
    """The archive's format and the size that it unpacks to, found without unpacking it."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    limits.require("the number of its members", len(members), limits.MAX_TENSORS)
    size = sum(member.file_size for member in members)
    limits.require("its unpacked size in bytes", size, limits.unpacked_bytes(path.stat().st_size))
    # Only with these two does zipfile stop unpacking at the size that a member declares.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError("it is compressed in a way that neither NumPy nor PyTorch writes. Unpack it first")
    if pickles := [member.file_size for member in members if member.filename.endswith("/data.pkl")]:
        limits.require("the size of its pickle in bytes", max(pickles), limits.MAX_HEADER_BYTES)
        return "pytorch", size
    if any(member.filename.endswith(".npy") for member in members):
        return "npz", size
    raise InputError("it is a zip archive, but neither an npz nor a PyTorch file. Unpack it first")


def read_npz(path: Path) -> Iterator[tuple[str, Array]]:
    pickled = numeric = False
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            with archive.open(member) as file:
                is_first_version = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (
                    npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
                )(file)
                pickled |= dtype.hasobject
                if dtype.kind in "biuf":
                    claimed = prod(shape) * dtype.itemsize
                    if claimed > member.file_size:
                        raise InputError(f"an array claims {claimed:,} bytes but has {member.file_size:,}")
                    file.seek(0)
                    numeric = True
                    yield (
                        member.filename.removesuffix(".npy"),
                        np.asarray(npy.read_array(file, allow_pickle=False)),
                    )
    if pickled and not numeric:
        raise InputError("its arrays are pickled objects, which could run code and are never loaded")
