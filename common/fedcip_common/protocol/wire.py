"""The protocol in Flower's records: a header of JSON, and ciphertext as arrays of bytes."""

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedcip_common.ckks.ciphertext import Ciphertext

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
