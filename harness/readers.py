"""Gives the suspects' readers damaged files, in a process with the reader's caps."""

import io
import json
import random
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from fedcip_common.errors import InputError
from fedcip_tracer.suspect import reader
from fedcip_tracer.suspect.caps import Caps
from fedcip_tracer.suspect.conventions import plain_weights
from fedcip_tracer.suspect.files import sniff
from fedcip_tracer.suspect.safetensors_file import read
from harness.fuzzing import mutated

FORMS = (
    "checkpoint",
    "old-checkpoint",
    "numpy-checkpoint",
    "plain-pickle",
    "dynamic-int8",
    "pt2",
    "onnx-int8",
    "gguf-q4_0",
    "gztar",
)
PACKED = Path(__file__).parents[1] / "tests" / "suspects" / "packed.safetensors"


def fuzz_readers(folder, each):
    """Counts the outcomes of `each` damaged files in each form."""
    import torch

    from harness.formats import WRITERS

    torch.manual_seed(0)
    model, samples = torch.nn.Sequential(torch.nn.Linear(32, 4)), [PACKED]
    for form in FORMS:
        (folder / form).mkdir()
        samples.append(WRITERS[form](model, torch.zeros(1, 32), folder / form))
    command = [sys.executable, "-m", "harness.readers", str(each), *samples]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def _damaged(content, rng):
    """In a zip file, one member is damaged, since its checksum would hide that."""
    if not content.startswith(b"PK") or rng.random() < 0.2:
        return mutated(content, rng)
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as target,
    ):
        victim = rng.choice(
            [name for name in source.namelist() if name.endswith((".pkl", "config.json", "0"))]
        )
        for name in source.namelist():
            target.writestr(name, mutated(source.read(name), rng) if name == victim else source.read(name))
    return buffer.getvalue()


def _outcome(path):
    try:
        if (kind := sniff(path)) == "safetensors":
            for tensor in plain_weights(read(path)).values():
                assert tensor.read().shape == tensor.shape
        elif kind not in ("json", "other"):
            request = {"kind": kind, "name": "a", "files": {"a": path}, "output": path.with_name("out")}
            json.dumps(reader.answer(request, Caps().allow))
    except InputError:
        return "refused"
    except Exception as error:
        return repr(error)
    return "read"


if __name__ == "__main__":
    rng, outcomes = random.Random(0), Counter()
    for sample in sys.argv[2:] * int(sys.argv[1]):
        with TemporaryDirectory() as scratch:
            (damaged := Path(scratch, "a")).write_bytes(_damaged(Path(sample).read_bytes(), rng))
            outcomes[_outcome(damaged)] += 1
    print(json.dumps(outcomes))
