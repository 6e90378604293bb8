"""Reads a GGUF file, with its quantisation and its converter's reordering undone."""

from collections.abc import Iterator
from pathlib import Path

import gguf

from fedcip_tracer.suspect.stored import Array

_INTERLEAVING = ("llama", "granite", "minicpm", "olmo")
"""For these llama.cpp has the two halves of each head's queries and keys interleaved."""


def read(path: Path) -> Iterator[tuple[str, Array]]:
    file = gguf.GGUFReader(path)

    def setting(key: str) -> object:
        return field.contents() if (field := file.get_field(key)) else None

    family = setting("general.architecture")
    queries = setting(f"{family}.attention.head_count") if family in _INTERLEAVING else None
    keys = queries and (setting(f"{family}.attention.head_count_kv") or queries)
    for tensor in file.tensors:
        values = tensor.data
        if values.dtype == "uint8":
            values = gguf.dequantize(values, tensor.tensor_type)
        heads = {"attn_q.weight": queries, "attn_k.weight": keys}.get(tensor.name.split(".", 2)[-1])
        if isinstance(heads, int):
            values = values.reshape(heads, -1, 2, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)
        yield tensor.name, values
