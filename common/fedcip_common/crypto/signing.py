"""One line of JSON that carries a signature over its own body, byte for byte."""

import re

from fedcip_common.crypto import keys
from fedcip_common.schema import Schema

_LINE = re.compile(rb'\{"signature":"([0-9a-f]{128})","body":(.*)\}')


def sign(signing_key: bytes, purpose: str, body: Schema) -> bytes:
    data = body.model_dump_json().encode()
    return b'{"signature":"%s","body":%s}' % (keys.sign(signing_key, purpose, data).hex().encode(), data)


def unverified_body(line: bytes) -> bytes:
    return _split(line)[1]


def verify(key: bytes, purpose: str, line: bytes) -> bytes:
    """The body. Raises ValueError unless the key's holder signed it for this purpose."""
    signature, body = _split(line)
    if not keys.is_signed(key, purpose, body, signature):
        raise ValueError("its signature is wrong")
    return body


def _split(line: bytes) -> tuple[bytes, bytes]:
    match = _LINE.fullmatch(line.strip())
    if not match:
        raise ValueError("it is not a signed line")
    return bytes.fromhex(match[1].decode()), match[2]
