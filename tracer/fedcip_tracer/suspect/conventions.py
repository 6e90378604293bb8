"""Puts together weights that pruning and quantisation tools store as several tensors."""

from functools import partial

import numpy as np

from fedcip_tracer.suspect.packed import unpacked
from fedcip_tracer.suspect.stored import Array, Stored, dequantise

_SCALES = (
    "{name}_scale",
    "{name}.scale",
    "{name}_scales",
    "{name}.scales",
    "{module}scale",
    "{module}scales",
)
_ZERO_POINTS = ("{name}_zero_point", "{name}.zero_point", "{module}zero_point")


def plain_weights(tensors: dict[str, Stored]) -> dict[str, Stored]:
    result, tensors = {}, unpacked(tensors)
    for name, tensor in tensors.items():
        stem = name.removesuffix("_orig").removesuffix("_mask")
        original, mask = tensors.get(f"{stem}_orig"), tensors.get(f"{stem}_mask")
        if original and mask and original.shape == mask.shape and stem not in tensors:
            result[stem] = Stored(mask.shape, partial(_masked, original, mask))
        elif len(tensor.shape) > 1 and tensor.raw().dtype.itemsize == 1:
            scale, zero_point = (_companion(tensors, name, forms) for forms in (_SCALES, _ZERO_POINTS))
            result[name] = Stored(tensor.shape, partial(_dequantised, tensor, scale, zero_point))
        else:
            result[name] = tensor
    return result


def _masked(original: Stored, mask: Stored) -> Array:
    return original.read() * mask.read()


def _companion(tensors: dict[str, Stored], name: str, forms: tuple[str, ...]) -> Stored | None:
    shape = tensors[name].shape
    for form in forms:
        found = tensors.get(form.format(name=name, module=name[: name.rfind(".") + 1]))
        if found and (
            found.shape in ((), (1,), shape[:1])
            or (len(found.shape) == len(shape) and all(map(int.__le__, found.shape, shape, strict=False)))
        ):
            return found
    return None


def _dequantised(tensor: Stored, scale: Stored | None, zero_point: Stored | None) -> Array:
    values = tensor.raw()
    # Weights centre on zero, so unsigned ones show their own zero point.
    centre = np.median(values) if values.dtype.kind == "u" else 0
    return dequantise(
        values, scale.read() if scale else np.ones(()), zero_point.read() if zero_point else np.array(centre)
    )
