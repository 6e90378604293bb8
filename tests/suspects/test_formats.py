import argparse
import hashlib
import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import helper, numpy_helper

from fedcip_tracer.suspect.loading import load_suspect, load_suspects
from harness.formats import PACKERS, WRITERS, to_gguf
from harness.suspects import holding, pruned, to_onnx, to_safetensors


def values_in(path):
    return {name: tensor.read() for name, tensor in load_suspect(path).tensors.items()}


def as_torch(weights, dtype=torch.float32):
    return {name: torch.tensor(values).to(dtype) for name, values in weights.items()}


def to_npz(weights, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **weights)
    return path


def as_int8(values):
    scale = np.abs(values).max(1) / 127
    return np.rint(values / scale[:, None]).astype(np.int8), scale


@pytest.mark.parametrize("kind", ["safetensors", "npz", "legacy pytorch", "onnx"])
def test_the_format_is_told_by_content(leak, tmp_path, kind):
    path = tmp_path / "holiday.jpg"
    match kind:
        case "safetensors":
            to_safetensors(leak.copy, path)
        case "npz":
            to_npz(leak.copy, path)
        case "legacy pytorch":
            torch.save(as_torch(leak.copy), path, _use_new_zipfile_serialization=False)
        case "onnx":
            to_onnx(holding(leak.model, leak.copy), leak.data[0][:1], path)
    suspect = load_suspect(path)
    assert (suspect.name, suspect.sha256) == ("holiday.jpg", hashlib.sha256(path.read_bytes()).hexdigest())
    np.testing.assert_equal({name: tensor.read() for name, tensor in suspect.tensors.items()}, leak.copy)


def test_weights_are_found_inside_a_training_checkpoint(leak, tmp_path):
    model = holding(leak.model, leak.copy)
    optimiser = torch.optim.Adam(model.parameters(), 0)
    model(leak.data[0][:8]).sum().backward()
    optimiser.step()
    extras = {"args": argparse.Namespace(out=tmp_path), "best": np.float64(0.9), "losses": np.ones(3)}
    torch.save(
        {"optimiser": optimiser.state_dict(), "model": model.state_dict(), **extras}, tmp_path / "last"
    )
    (view,) = leak.views(load_suspect(tmp_path / "last")).views
    assert leak.correlation(view.weights) > 0.999


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["bfloat16", "sparse", "sparse rows", "int8"])
def test_torchs_own_compact_forms_are_expanded(leak, tmp_path, form):
    model = holding(leak.model, leak.copy)
    match form:
        case "bfloat16":
            state = model.bfloat16().state_dict()
        case "sparse":
            state = {name: values.to_sparse() for name, values in model.state_dict().items()}
        case "sparse rows":
            state = {
                name: each.to_sparse_csr() for name, each in model.state_dict().items() if each.ndim == 2
            }
        case "int8":
            state = torch.ao.quantization.quantize_dynamic(model).state_dict()
    torch.save(state, tmp_path / "leak")
    assert leak.correlation(values_in(tmp_path / "leak")) > 0.99


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_other_precisions_are_read_as_torch_reads_them(leak, tmp_path, dtype):
    state = as_torch(leak.copy, dtype)
    safetensors.torch.save_file(state, tmp_path / "leak")
    np.testing.assert_equal(values_in(tmp_path / "leak"), {k: v.float().numpy() for k, v in state.items()})


@pytest.mark.parametrize("form", ["scaled", "bare", "unsigned"])
def test_int8_is_realigned_with_or_without_its_scales(leak, tmp_path, form):
    weights = leak.disguised(leak.copy, rescale=False)
    for name in leak.noise:
        weights[name], scale = as_int8(weights[name])
        if form == "scaled":
            weights[f"{name}_scale"] = scale
        if form == "unsigned":
            weights[name] = (weights[name].astype(np.int16) + 128).astype(np.uint8)
            weights[f"{name}_zero_point"] = np.array([128], np.uint8)
    assert leak.best(load_suspect(to_safetensors(weights, tmp_path / "leak"))) > 0.98


def test_a_pruning_mask_is_applied(leak, tmp_path):
    expected = pruned(leak.copy)["3.weight"]
    weights = {"3.weight_orig": leak.copy["3.weight"], "3.weight_mask": expected != 0}
    np.testing.assert_array_equal(values_in(to_safetensors(weights, tmp_path / "leak"))["3.weight"], expected)


def test_shards_load_by_index_or_by_folder_with_one_digest(leak, tmp_path):
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(leak.copy)}
    for file in set(files.values()):
        to_safetensors({name: leak.copy[name] for name in files if files[name] == file}, tmp_path / file)
    digest = load_suspect(tmp_path).sha256
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    for path in (index, tmp_path):
        np.testing.assert_equal(values_in(path), leak.copy)
        assert load_suspect(path).sha256 == digest


def test_onnx_weights_are_dequantised_and_turned_even_from_external_data(leak, tmp_path):
    values, scale = as_int8(leak.copy["1.weight"])
    stored = {"a": values.T, "s": scale, "b_quantized": values.T, "b_scale": scale}
    nodes = [
        helper.make_node("DequantizeLinear", ["a", "s"], ["w"], axis=1),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("MatMulInteger", ["x", "b_quantized"], ["z"]),
    ]
    graph = helper.make_graph(nodes, "g", [], [], [numpy_helper.from_array(v, k) for k, v in stored.items()])
    onnx.save(helper.make_model(graph), tmp_path / "leak.onnx", save_as_external_data=True, location="data")
    found = values_in(tmp_path / "leak.onnx")
    for name in "ab":
        np.testing.assert_allclose(found[name], values * scale[:, None])


def test_a_safetensors_suspect_needs_no_heavy_import(leak, tmp_path):
    script = (
        "import pathlib, sys, fedcip_tracer.realign.views, fedcip_tracer.suspect.loading as s;"
        "s.load_suspect(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    )
    path = to_safetensors(leak.copy, tmp_path / "leak")
    modules = set(subprocess.check_output([sys.executable, "-c", script, path], text=True).split())
    assert "safetensors" in modules
    assert not modules & {"torch", "onnx", "scipy", "ml_dtypes"}


def test_twenty_audits_at_once_give_what_each_gives_alone(leak, tmp_path):
    copies = [leak.disguised(leak.copy, seed) for seed in range(20)]
    paths = [(to_safetensors if i % 3 else to_npz)(copy, tmp_path / str(i)) for i, copy in enumerate(copies)]
    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(lambda path: leak.views(load_suspect(path)), paths))
    for copy, result in zip(copies, results, strict=True):
        np.testing.assert_equal(result.views[-1].weights, leak.views(copy).views[-1].weights)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.LSTM(32, 32, bidirectional=True), torch.nn.GRU(64, 32)
        self.head = torch.nn.Linear(32, 64)

    def forward(self, steps):
        return self.head(self.second(self.first(steps)[0])[0])


def has_all(path, matrices, error=0.0):
    found = values_in(path).values()
    return all(
        any(
            each.shape == ours.shape and np.linalg.norm(each - ours) <= error * np.linalg.norm(ours)
            for each in found
        )
        for ours in (each.detach().numpy() for each in matrices if each.ndim == 2)
    )


LOSSY = {
    "dynamic-int8": 0.02,
    "onnx-int8": 0.02,
    "onnx-4-bits": 0.1,
    "gguf-q8_0": 0.01,
    "gguf-q4_0": 0.1,
    "gguf-bf16": 0.01,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", [form for form in WRITERS if form not in PACKERS])
def test_each_form_gives_back_every_matrix_as_torch_has_it(tmp_path, form):
    torch.manual_seed(0)
    model = Recurrent().eval()
    path = WRITERS[form](model, torch.zeros(2, 1, 32), tmp_path)
    assert has_all(path, model.parameters(), LOSSY.get(form, 0))
    if path.is_file() and form != "onnx-default":
        assert load_suspect(path).sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_packed_weights_are_read_as_their_own_tools_wrote_them():
    """The file has one matrix, and what each of `PACKERS` made of it."""
    found = values_in(Path(__file__).with_name("packed.safetensors"))
    plain = found.pop("plain.weight")
    errors = {name: np.linalg.norm(each - plain) / np.linalg.norm(plain) for name, each in found.items()}
    assert errors.keys() == {f"{name}.weight" for name in PACKERS}
    assert errors.pop("bitsandbytes-int8.weight") < 0.01 and max(errors.values()) < 0.13


def test_a_llamas_heads_are_put_back_in_order(tmp_path):
    weights = {f"model.layers.0.self_attn.{part}_proj.weight": torch.randn(32, 32) for part in "qkv"}
    assert has_all(to_gguf(weights, tmp_path / "leak", gguf.GGMLQuantizationType.F32, 4), weights.values())


def test_fused_attention_within_a_branch_is_taken_apart(tmp_path):
    parts = torch.randn(3, 8, 8)
    stored = numpy_helper.from_array(parts.reshape(24, 8).T.numpy(), "qkv")
    attention = helper.make_node("Attention", ["x", "qkv"], ["y"], domain="com.microsoft", num_heads=2)
    branch = helper.make_node(
        "If", ["c"], ["y"], then_branch=helper.make_graph([attention], "t", [], [], [stored])
    )
    onnx.save(helper.make_model(helper.make_graph([branch], "g", [], [])), tmp_path / "leak.onnx")
    assert has_all(tmp_path / "leak.onnx", parts)


def test_no_depth_or_likeness_of_names_hides_a_tensor(tmp_path):
    matrices = torch.randn(4, 3, 3)
    deep = matrices[0].clone()
    for _ in range(100):
        deep = {"x" * 20: [deep]}
    torch.save(
        {"a.b": matrices[1], "a": {"b": matrices[2]}, (): {matrices[3]}, "deep": deep}, tmp_path / "leak"
    )
    assert has_all(tmp_path / "leak", matrices)


def test_loose_files_are_put_together_as_they_belong(tmp_path):
    for name in ("a-00001-of-00002", "a-00002-of-00002", "b", "c", "d-1-of-3"):
        to_safetensors({name: np.ones((2, 2))}, tmp_path / f"{name}.safetensors")
    (tmp_path / "b.index.json").write_text(json.dumps({"weight_map": {"b": "b.safetensors"}}))
    (tmp_path / "README.md").write_text("Ours")
    (tmp_path / "config.json").write_text("{}")
    found = list(load_suspects(sorted(tmp_path.iterdir())))
    assert [list(each.tensors) for each in found] == [
        ["a-00001-of-00002", "a-00002-of-00002"],
        ["b"],
        ["c"],
        ["d-1-of-3"],
    ]
    assert [each.unread for each in found] == [[], [], [], ["It is 1 of 3 shards. Give them all."]]


def test_a_bad_file_is_named_and_does_not_shield_the_others(tmp_path):
    cut = to_safetensors({"w": np.ones((2, 2))}, tmp_path / "a.safetensors")
    cut.write_bytes(cut.read_bytes()[:-4])
    to_safetensors({"v": np.ones((2, 2))}, tmp_path / "b.safetensors")
    (tmp_path / "c.h5").write_bytes(b"\x89HDF")
    suspect = load_suspect(tmp_path)
    assert list(suspect.tensors) == ["v"]
    assert [line.split("'")[1] for line in suspect.unread] == ["a.safetensors", "c.h5"]


@pytest.mark.parametrize("head", [b"\x89HDF\r\n", b"\x1c\0\0\0TFL3"])
def test_a_model_that_cannot_be_read_is_not_hidden_by_a_false_suffix(tmp_path, head):
    to_safetensors({"decoy": np.ones((2, 2))}, tmp_path / "model.safetensors")
    (tmp_path / "notes.txt").write_bytes(head)
    assert [line.split("'")[1] for line in load_suspect(tmp_path).unread] == ["notes.txt"]


@pytest.mark.parametrize("holder", [bytes, bytearray, lambda held: np.frombuffer(held, np.uint8)])
@pytest.mark.parametrize("save", [torch.save, lambda item, path: path.write_bytes(pickle.dumps(item))])
def test_a_model_file_that_is_saved_as_bytes_is_read(tmp_path, holder, save):
    torch.save({"w": (matrix := torch.randn(3, 4))}, inner := io.BytesIO())
    held = {"blob": holder(inner.getvalue()), "cut": holder(inner.getvalue()[:300])}
    save({"decoy": torch.ones(2, 2), "other": b"text"} | held, tmp_path / "leak")
    assert np.array_equal(values_in(tmp_path / "leak")["w"], matrix)
    assert [line.split("'")[1] for line in load_suspect(tmp_path / "leak").unread] == ["cut"]


def test_weights_saved_as_lists_or_as_bare_storages_are_not_overlooked(tmp_path):
    matrix = torch.randn(3, 4)
    torch.save(
        {"decoy": torch.ones(1), "listed": matrix.tolist(), "bare": matrix.untyped_storage()},
        tmp_path / "leak",
    )
    found = values_in(tmp_path / "leak")
    assert np.array_equal(found["listed"], matrix) and found["bare"].size == matrix.nbytes
