import io
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from compression import zstd
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.loading import load_suspect
from harness.fuzzing import HUGE, npy_header, with_header
from harness.readers import fuzz_readers
from harness.suspects import to_safetensors


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def declaring(size, archive):
    """The archive, with its only member declared to unpack to `size` bytes."""
    start = archive.rindex(b"PK\1\2") + 24
    return archive[:start] + struct.pack("<I", size) + archive[start + 4 :]


def onnx_with(dims, location=None):
    tensor = onnx.TensorProto(name="w", dims=dims, data_type=onnx.TensorProto.FLOAT)
    if location:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    return helper.make_model(helper.make_graph([], "g", [], [], [tensor])).SerializeToString()


LONG_MEMBER = zipped({"w.npy": npy_header((2**20,)) + bytes(2**22)})
BAD_FILES = {
    "empty": (b"", "is empty"),
    "text": (b"Dear auditor,", "not a safetensors, PyTorch, NumPy, ONNX or GGUF file"),
    "plain pickle": (pickle.dumps({"w": [1.0]}), "holds no tensors"),
    "other JSON": (b'{"layers": 2}', "not a safetensors"),
    "no tensors": (with_header({})[:-16], "holds no tensors"),
    "huge header": (struct.pack("<Q", 2**40) + b"{}", "size of its header"),
    "huge safetensor": (with_header(HUGE), "damaged safetensors"),
    "huge array": (zipped({"w.npy": npy_header((10**6, 10**6))}), "damaged NumPy"),
    "huge ONNX tensor": (onnx_with([10**6, 10**6]), "damaged ONNX"),
    "archive that unpacks too far": (zstd.compress(bytes(limits.FREE_BYTES + 2**23)), "unpacked size"),
    "archive that understates": (declaring(200, LONG_MEMBER), "damaged archive"),
    "archives too deep": (reduce(lambda inner, _: zipped({"z": inner}), range(6), LONG_MEMBER), "depth"),
    "damaged GGUF": (b"GGUF\3\0\0\0" + b"\xff" * 50, "damaged GGUF"),
    "cut archive": (LONG_MEMBER[:-30], "damaged archive"),
    "pickled arrays": (zipped({"w.npy": npy_header((), "|O") + pickle.dumps({})}), "holds no tensors"),
    "damaged ONNX": (b"\x08" + b"\xff" * 50, "damaged ONNX"),
    "missing shard": (b'{"weight_map": {"w": "gone"}}', "needs the file 'gone'"),
    "shard elsewhere": (b'{"weight_map": {"w": "../outside"}}', "same folder"),
    "linked shard": (b'{"weight_map": {"w": "link"}}', "same folder"),
    "external data elsewhere": (onnx_with([1], "../outside"), "same folder"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, case):
    content, cause = BAD_FILES[case]
    (folder := tmp_path / "upload").mkdir()
    (folder / "link").symlink_to(to_safetensors({"w": np.ones(4)}, tmp_path / "outside"))
    (folder / "file").write_bytes(content)
    with pytest.raises(InputError, match=f"suspect leak.bin: .*{cause}"):
        load_suspect(folder / "file", "leak.bin")


@pytest.mark.parametrize(
    ("start", "limit"), [(with_header(HUGE), limits.MAX_FILE_BYTES), (b"\x08", limits.MAX_ONNX_BYTES)]
)
def test_a_file_past_the_limit_is_refused_by_its_size(tmp_path, start, limit):
    (path := tmp_path / "sparse").write_bytes(start)
    os.truncate(path, limit + 1)
    with pytest.raises(InputError, match=f"the limit is {limit:,}"):
        load_suspect(path)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"pipe": "not a regular file", "gone": "No such file", ".": "holds no"}.items():
        with pytest.raises(InputError, match=cause):
            load_suspect(tmp_path / name)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("is_archive", [True, False])
def test_code_in_a_pytorch_file_never_runs(tmp_path, is_archive):
    content = {"w": torch.ones(2, 2), "extra": Touching(tmp_path / "ran")}
    torch.save(content, tmp_path / "leak", _use_new_zipfile_serialization=is_archive)
    assert list(load_suspect(tmp_path / "leak").tensors) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_a_module_that_a_pickle_names_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
    (tmp_path / "leak").write_bytes(b"\x80\2cplanted\nanything\n)R." + pickle.dumps(np.ones((2, 2))))
    assert len(load_suspect(tmp_path / "leak").tensors) == 1
    assert not (tmp_path / "ran").exists()


def test_an_archives_names_are_never_paths(tmp_path):
    names = ["../../escaped.npy", f"{tmp_path}/absolute.npy"]
    (tmp_path / "leak").write_bytes(zipped(dict.fromkeys(names, npy_header((2,)) + bytes(8))))
    assert len(load_suspect(tmp_path / "leak").tensors) == 2
    assert [each.name for each in tmp_path.iterdir()] == ["leak"]


def test_an_old_pytorch_checkpoint_is_read_whole_or_refused(tmp_path):
    shared, path = torch.rand(4, 6), tmp_path / "leak"
    state = {
        "w": shared.T,
        "v": torch.nn.Parameter(shared[1:, 2:]),
        "h": shared.bfloat16(),
        "n": torch.tensor(3),
    }
    torch.save(state | {"loss": np.float64(0.5)}, path, _use_new_zipfile_serialization=False)
    assert {name: each.read().tolist() for name, each in load_suspect(path).tensors.items()} == {
        name: each.tolist() for name, each in state.items()
    }
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match="cut short"):
        load_suspect(path)


def test_a_few_bytes_cannot_pose_as_a_huge_pytorch_tensor(tmp_path):
    torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "leak")
    with pytest.raises(InputError, match="size of its tensors"):
        load_suspect(tmp_path / "leak")


def test_a_reader_stops_at_its_memory_cap(tmp_path):
    """Each empty message takes two bytes in the file and over a hundred once parsed."""
    graph = helper.make_model(onnx.GraphProto(initializer=[onnx.TensorProto()] * 1000)).SerializeToString()
    (tmp_path / "leak").write_bytes(graph * 15_000)
    script = """
import pathlib, resource, sys, fedcip_tracer.suspect.loading
try:
    fedcip_tracer.suspect.loading.load_suspect(pathlib.Path(sys.argv[1]))
finally:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "leak"], capture_output=True, text=True)
    assert "InputError: Cannot use the suspect" in result.stderr
    assert 1024 * int(result.stdout) < limits.reader_bytes(len(graph) * 15_000) + 200 * limits.MIB


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 200), st.sampled_from(b'0189 ,"[]{}-IU\0\xff'))
def test_a_damaged_safetensors_file_is_refused_or_read_as_finite_values(tmp_path_factory, position, byte):
    weights = {"w": np.ones((4, 4), np.int8), "w_scale": np.ones(4, np.float32), "v": np.ones((2, 2))}
    path = to_safetensors(weights, tmp_path_factory.getbasetemp() / "damaged")
    content = bytearray(path.read_bytes())
    content[position] = byte
    path.write_bytes(content)
    try:
        tensors = load_suspect(path).tensors
    except InputError as error:
        assert "the suspect damaged" in str(error)
    else:
        assert all(np.isfinite(tensor.read()).all() for tensor in tensors.values())


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_of_each_form_are_refused_or_read_under_the_caps(tmp_path):
    outcomes = fuzz_readers(tmp_path, 30)
    assert set(outcomes) == {"read", "refused"}, outcomes
