"""Damaged forms of what the server and the tracer parse."""

import io
import json
import struct

import numpy as np

HUGE = {"w": {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4 * 10**12]}}
COUNTS = (0, 1, 2, 3, 16, 2**15, 2**24, 25_000_000, 2**31, 2**32, 2**40, 2**63, 2**64 - 1)


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        near_an_end = rng.choice([rng.randrange(120), len(content) - 1 - rng.randrange(120)])
        at = max(0, min(len(content) - 1, rng.choice([near_an_end, rng.randrange(len(content) + 1)])))
        match rng.randrange(6):
            case 0 if content:
                content[at] ^= 1 << rng.randrange(8)
            case 1:
                content[at : at + 8] = struct.pack("<Q", rng.choice(COUNTS))
            case 2:
                del content[at:]
            case 3:
                del content[at : at + rng.randrange(200)]
            case 4:
                content[at:at] = rng.randbytes(rng.randrange(40))
            case 5:
                content[at:at] = content[max(0, at - rng.randrange(400)) : at]
    return bytes(content)


def mutated_lines(content, rng):
    lines = content.splitlines(keepends=True)
    first, second = rng.randrange(len(lines)), rng.randrange(len(lines))
    match rng.randrange(5):
        case 0:
            lines[first], lines[second] = lines[second], lines[first]
        case 1:
            del lines[first : first + rng.randint(1, 3)]
        case 2:
            lines.insert(first, lines[second])
        case 3:
            nested = b"[" * 100_000 + rng.choice([b"", b"]" * 100_000])
            lines[first] = lines[first].replace(
                b'"record":', b'"record":' + rng.choice([nested, b"1e999", b"9" * 5000])
            )
        case 4:
            lines[first] = mutated(lines[first], rng)
    return b"".join(lines)


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(16)


def npy_header(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()
