"""The protocol in Flower's records: a header of JSON, and ciphertext as arrays of bytes."""

from collections.abc import Callable, Container

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from fedcip_common.ciphertext import Ciphertext

HEADER = "fedcip/1"
"""The key names the protocol's version."""
FAREWELL = "query.farewell"
"""The type of the empty message that tells a deployed node that the run is over."""


def pack(header: bytes, ciphertext: Ciphertext | None = None) -> RecordDict:
    content = RecordDict({"header": ConfigRecord({HEADER: header})})
    if ciphertext:
        content["ciphertext"] = ArrayRecord(
            {
                f"{number:06}": Array(dtype="uint8", shape=(len(part),), stype="ckks.tenseal", data=part)
                for number, part in enumerate(ciphertext.parts)
            }
        )
    return content


def header_of(content: RecordDict) -> bytes:
    """Raises ValueError if there is none."""
    header = content.config_records.get("header", ConfigRecord()).get(HEADER)
    if not isinstance(header, bytes):
        raise ValueError(f"it has no {HEADER} header")
    return header


def ciphertext_of(content: RecordDict, digest: bytes) -> Ciphertext:
    """Raises ValueError unless it has this digest. SEAL itself would load most corrupt ciphertexts."""
    arrays = content.array_records.get("ciphertext", ArrayRecord())
    ciphertext = Ciphertext.from_parts(arrays[name].data for name in sorted(arrays))
    if ciphertext.digest != digest:
        raise ValueError("it does not have the digest that its header gives")
    return ciphertext


def push_objects(message: Message, wanted: Container[str], push: Callable[[str, bytes], None]) -> None:
    """One at a time, where Flower would first copy all. The root goes last, to show that all are there."""
    for name, part in get_all_nested_objects(message).items():
        if name in wanted:
            push(name, part.deflate())
