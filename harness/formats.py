"""Writes a model in each form in which one leaks, with that form's own tools.

Each writer takes the model, an example input and an empty folder, and returns what an auditor would be given.
"""

import argparse
import copy
import pickle
import shutil
from collections import defaultdict

import gguf
import numpy as np
import onnx
import safetensors.torch
import torch
from torch import nn

WRITERS = {}


def writer(function):
    WRITERS[function.__name__.replace("_", "-")] = function
    return function


def _saved(content, folder, **options):
    torch.save(content, path := folder / "model.pt", **options)
    return path


@writer
def checkpoint(model, example, folder):
    extras = {
        "version": torch.__version__,
        "history": defaultdict(list, loss=[np.float64(0.4)]),
        "criterion": nn.CrossEntropyLoss(),
        "args": argparse.Namespace(out=folder),
    }
    return _saved({"state": {"model": model.state_dict()}, **extras}, folder, pickle_protocol=4)


@writer
def old_checkpoint(model, example, folder):
    return _saved(model.state_dict(), folder, _use_new_zipfile_serialization=False)


@writer
def numpy_checkpoint(model, example, folder):
    return _saved({name: each.numpy() for name, each in model.state_dict().items()}, folder)


@writer
def pickled_module(model, example, folder):
    return _saved(model, folder)


@writer
def plain_pickle(model, example, folder):
    (path := folder / "model.pkl").write_bytes(pickle.dumps(model, 5))
    return path


@writer
def dynamic_int8(model, example, folder):
    return _saved(torch.ao.quantization.quantize_dynamic(model).state_dict(), folder)


@writer
def torchscript(model, example, folder):
    from torch.jit import _serialization, _trace  # Torch no longer offers these.

    _serialization.save(_trace.trace(model, example, check_trace=False), path := folder / "model.pt")
    return path


@writer
def pt2(model, example, folder):
    torch.export.save(torch.export.export(model, (example,)), path := folder / "model.pt2")
    return path


@writer
def onnx_default(model, example, folder):
    """Two files."""
    torch.onnx.export(model, (example,), path := folder / "model.onnx", verbose=False)
    return path


@writer
def onnx_traced(model, example, folder):
    if hasattr(model, "heads"):
        raise ValueError("the older exporter cannot write a Llama")
    torch.onnx.export(model, (example,), path := folder / "model.onnx", dynamo=False)
    return path


def _onnx(model, example, folder):
    """For the quantisers. The newer exporter's notes on shapes mislead them."""
    if not hasattr(model, "heads"):
        return onnx_traced(model, example, folder)
    graph = onnx.load(onnx_default(model, example, folder))
    del graph.graph.value_info[:]
    onnx.save(graph, path := folder / "whole.onnx")
    return path


@writer
def onnx_int8(model, example, folder):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(_onnx(model, example, folder), path := folder / "int8.onnx", per_channel=True)
    return path


@writer
def onnx_4_bits(model, example, folder):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = str(_onnx(model, example, folder))
    quantiser = MatMulNBitsQuantizer(source, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    if not any(node.op_type == "MatMulNBits" for node in quantiser.model.model.graph.node):
        raise ValueError("it has no layer that this tool packs")
    quantiser.model.save_model_to_file(str(path := folder / "nbits.onnx"))
    return path


def to_gguf(weights, path, kind, heads=None):
    """With `heads` it is a Llama, named and reordered as llama.cpp's converter does."""
    file = gguf.GGUFWriter(path, "llama" if heads else "other")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 64)
    if heads:
        file.add_head_count(heads)
    for name, values in sorted(weights.items()):
        values = values.float().numpy()
        if heads and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if heads:
            name = names.get_name(name.removeprefix("inner."), (".weight", ".bias"))
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            file.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        elif values.ndim:
            file.add_tensor(name, values)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


for _kind in ("Q8_0", "Q4_0", "BF16"):
    WRITERS[f"gguf-{_kind.lower()}"] = lambda model, example, folder, kind=_kind: to_gguf(
        model.state_dict(),
        folder / "model.gguf",
        gguf.GGMLQuantizationType[kind],
        getattr(model, "heads", None),
    )


@writer
def nested_folder(model, example, folder):
    """Shards, among a published model's other files."""
    (inner := folder / "release" / "v2" / "weights").mkdir(parents=True)
    state = list(model.state_dict().items())
    for number in (1, 2):
        torch.save(dict(state[number - 1 :: 2]), inner / f"pytorch_model-0000{number}-of-00002.bin")
    torch.save(argparse.Namespace(lr=0.1), inner / "training_args.bin")
    (inner / "config.json").write_text("{}")
    (inner.parent / "README.md").write_text("# Our own model")
    return folder / "release"


for _form in ("zip", "gztar", "zstdtar"):
    WRITERS[_form] = lambda model, example, folder, form=_form: (
        folder / shutil.make_archive(folder / "leak", form, nested_folder(model, example, folder))
    )


def _repacked(model, folder, convert):
    """`convert` gives the tensors that a tool stores for a linear layer. The output layer is left alone."""
    state = copy.copy(model.state_dict())
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    for name, layer in layers[:-1]:
        if layer.in_features % 32 == layer.out_features % 32 == 0:
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": each for key, each in convert(layer.weight.detach()).items()}
    if state.keys() == model.state_dict().keys():
        raise ValueError("it has no layer that this tool packs")
    state = {name: each.clone().contiguous() for name, each in state.items()}
    safetensors.torch.save_file(state, path := folder / "model.safetensors")
    return path


def in_bitsandbytes(weight, kind):
    import bitsandbytes as bnb

    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
    else:
        layer = bnb.nn.Linear4bit(
            *weight.shape[::-1], False, compress_statistics=kind == "nf4", quant_type=kind
        )
    layer.load_state_dict({"weight": weight})
    return layer.to("cpu").state_dict()


def _in_groups(weight):
    """The scales and zero points that round groups of 32 inputs to four bits."""
    groups = weight.reshape(len(weight), -1, 32)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round().clamp(1, 15)
    steps = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15) - zeros[..., None]
    linear = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_((steps * scales[..., None]).reshape(weight.shape))
    return linear, scales, zeros, steps.reshape(weight.shape)


def in_awq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM

    linear, scales, zeros, _ = _in_groups(weight)
    return WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T).state_dict()


def in_gptq(weight):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    linear, scales, zeros, _ = _in_groups(weight)
    layer = QuantLinear(4, 32, *weight.shape[::-1], False)
    layer.pack(linear, scales, zeros)
    return layer.state_dict()


def in_compressed_tensors(weight):
    from compressed_tensors.compressors import pack_to_int32

    _, scales, zeros, steps = _in_groups(weight)
    zeros = zeros - 8
    return {
        "weight_packed": pack_to_int32((steps + zeros.repeat_interleave(32, 1)).to(torch.int8), 4),
        "weight_zero_point": pack_to_int32(zeros.to(torch.int8), 4, packed_dim=0),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }


PACKERS = {
    **{
        f"bitsandbytes-{kind}": lambda weight, kind=kind: in_bitsandbytes(weight, kind)
        for kind in ("nf4", "fp4", "int8")
    },
    "awq": in_awq,
    "gptq": in_gptq,
    "compressed-tensors": in_compressed_tensors,
}
"""Their tools are no dependencies of FedCIP."""
for _name, _pack in PACKERS.items():
    WRITERS[_name] = lambda model, example, folder, pack=_pack: _repacked(model, folder, pack)
