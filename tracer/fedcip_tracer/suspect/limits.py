"""Every limit on a suspect. A suspect is untrusted: whoever leaked it chose its bytes."""

from fedcip_common.errors import InputError

MIB = 2**20
GIB = 2**30

MAX_FILE_BYTES = 8 * GIB
"""Of a suspect, with all its shards or external data."""
MAX_HEADER_BYTES = 8 * MIB
"""Of a safetensors header or a shard index."""
MAX_ONNX_BYTES = 2 * GIB
"""Without its external data. Protobuf cannot write more."""
MAX_OUTPUT_BYTES = GIB
"""That an ONNX file gives for one batch."""
MAX_FILES = 1_000
"""In a folder or a request. An archive may have one for each tensor."""
MAX_MODELS = 16
"""Copies of the model in one suspect."""
MAX_TENSORS = 50_000
MAX_AXES = 16
MAX_NAME = 500
"""Of a longer tensor name, only the end is kept."""
MAX_NESTING = 6
"""Of archives within archives. A compression and a PyTorch file each count as one."""
MAX_NOTES = 10
"""About the files of a suspect that were not read."""
MAX_EXPANSION = 20
"""How many times its size a file may unpack to. A compressed model that is 95% zeros stays below this."""
FREE_BYTES = 256 * MIB
"""What any file may unpack to on top of that."""

MAX_CANDIDATES = 16
"""How many of a suspect's tensors are tried in the place of one of the model's."""
MAX_FREE_CHANNELS = 4_096
"""The longest axis that is reordered on a guess, where its symmetries are unknown."""
MAX_VALUE = 1e15
"""Anything larger counts as damaged, like NaN: its square would leave no room in float32."""


def unpacked_bytes(size: int) -> int:
    """How much a file of `size` bytes may unpack to."""
    return min(FREE_BYTES + MAX_EXPANSION * size, MAX_FILE_BYTES)


def reader_bytes(size: int) -> int:
    """The memory that a reader may take for `size` bytes of data, besides its libraries."""
    return GIB + 4 * size


def reader_seconds(size: int) -> int:
    """The processor time that a reader may take for `size` bytes of data, after loading its libraries."""
    return 10 + size // (5 * MIB)


def runner_seconds(size: int) -> int:
    """The processor time that an ONNX file of `size` bytes may take for one batch."""
    return 20 + size // MIB


def require(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise InputError(f"{what} is {amount:,}, and the limit is {limit:,}")
