"""The protocol in Flower's records: one signed header of JSON. Ciphertext travels beside it, as a parcel."""

from flwr.app import ConfigRecord, RecordDict

HEADER = "fedcip/2"
"""The key names the protocol's version."""
FAREWELL = "query.farewell"
"""The type of the message that tells a deployed node that the run is over."""


def pack(header: bytes) -> RecordDict:
    return RecordDict({"header": ConfigRecord({HEADER: header})})


def header_of(content: RecordDict) -> bytes:
    """Raises ValueError if there is none."""
    header = content.config_records.get("header", ConfigRecord()).get(HEADER)
    if not isinstance(header, bytes):
        raise ValueError(f"it has no {HEADER} header, so its sender may have another release of FedCIP")
    return header
