"""What realignment recovers, what it finds by chance, and what suspects cost.

    OMP_NUM_THREADS=1 python -m benchmarks.realign FASHION_MNIST_DIR [--parts recovery chance cost refusal]

The MLP and the CNNs train on Fashion-MNIST, and ResNet18 on the built-in digits.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from onnx import GraphProto, TensorProto, helper

from fedcip_client.data.datasets import load_dataset
from fedcip_client.models import build_model
from fedcip_tracer.suspect import limits
from fedcip_tracer.suspect.loading import load_suspect
from harness import suspects
from harness.fuzzing import HUGE, npy_header, with_header
from harness.suspects import Leak, holding, renamed, to_onnx, to_safetensors, train, weights_of

STEPS = {"mlp": 2000, "cnn": 200, "cnn-bn": 600, "resnet18": 60}
AUDIT = """
import json, os, pathlib, pickle, re, resource, sys
from fedcip_common.errors import InputError
from fedcip_tracer.realign.views import views
from fedcip_tracer.suspect.loading import load_suspect
try:
    suspect = load_suspect(pathlib.Path(sys.argv[1]))
    outcome = [view.name for view in views(suspect, *pickle.loads(sys.stdin.buffer.read())).views]
except InputError as error:
    outcome = str(error)
own = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
readers = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([sum(os.times()[:4]), max(own, readers), outcome]))
"""


@cache
def _trained(name, data_dir, steps, seed, decay):
    if name == "resnet18":
        data = suspects.digits()
    else:
        samples = load_dataset("fashion-mnist", data_dir).train
        data = torch.tensor(samples.x) / 255, torch.tensor(samples.y)
    torch.manual_seed(seed)
    return Leak.of(train(build_model(name, data[0].shape[1:], 10), data, steps, decay), data)


def trained(name, arguments, seed=0, decay=0.0):
    return _trained(name, arguments.data_dir, arguments.steps or STEPS[name], seed, decay)


def recovery(arguments, folder):
    for name in arguments.models or STEPS:
        leak = trained(name, arguments)

        def tuned(weights, leak=leak, steps=(arguments.steps or STEPS[name]) // 4):
            return weights_of(train(holding(leak.model, weights), leak.data, steps))

        def exported(weights, leak=leak):
            return load_suspect(to_onnx(holding(leak.model, weights), leak.data[0][:1], folder / "onnx"))

        disguised = leak.disguised(leak.copy)
        for change in (dict, suspects.halved, exported, renamed, suspects.with_new_head):
            print(f"{name}, disguised, {change.__name__}: {leak.best(change(disguised)):.3f}")
        alone = suspects.carriers_alone(disguised, leak.layout)
        print(f"{name}, disguised, carriers alone: {leak.best(alone):.3f}")
        for change in (suspects.pruned, suspects.quantised, tuned):
            first, last = change(leak.copy), change(disguised)
            print(
                f"{name}, {change.__name__}, then disguised: {leak.best(leak.disguised(first)):.3f}"
                f" of {leak.correlation(first):.3f}; disguised first: {leak.best(last):.3f}"
                f" of {leak.correlation(leak.undone(last)):.3f}"
            )
    leak = trained("mlp", arguments, decay=5e-4)
    weights = leak.views(leak.disguised(leak.copy)).views[-1].weights
    print(f"mlp with weight decay: {leak.correlation(weights):.3f}, bits {leak.agreement(weights):.3f}")


def chance(arguments, _):
    """The owner's copy trains on with its marks held in place, so that the other weights adapt."""
    base, unrelated = trained("mlp", arguments), weights_of(trained("mlp", arguments, seed=1).model)
    agreements = []
    for seed in range(arguments.seeds):
        leak = Leak.of(base.model, base.data, seed, marks=6400)
        marks = leak.layout.gather(leak.reference, leak.hidden)
        for _ in range(5):
            weights = weights_of(train(holding(leak.model, leak.reference), leak.data, 20))
            leak.reference = leak.with_hidden(weights, marks)
        suspect = leak.disguised(unrelated, seed)
        both = (leak, replace(leak, hidden=leak.hidden[:0]))
        agreements.append([leak.agreement(seen.views(suspect).views[-1].weights) for seen in both])
    for label, values in zip(("hidden", "in sight"), np.transpose(agreements), strict=True):
        print(
            f"marks {label}: mean {values.mean():.4f}, deviation {values.std():.4f}, most {values.max():.4f}"
        )


def audit(label, path, leak=None):
    """In a process of its own, with its imports and its readers."""
    kit = (
        pickle.dumps((leak.layout, leak.symmetries, leak.reference, leak.hidden, leak.strengths))
        if leak
        else b""
    )
    seconds, peak, outcome = json.loads(
        subprocess.check_output([sys.executable, "-c", AUDIT, path], input=kit)
    )
    print(f"{label}: {seconds:.2f} s, {peak // 1024} MiB, {outcome}")


def cost(arguments, folder):
    for name in arguments.models or ("mlp", "resnet18"):
        leak, path = trained(name, arguments), folder / "suspect"
        disguised, unrelated = leak.disguised(leak.copy), weights_of(trained(name, arguments, seed=1).model)
        suspects = {"plain": leak.copy, "disguised": disguised, "disguised, renamed": renamed(disguised)}
        for label, weights in (
            suspects | {"unrelated": unrelated, "unrelated, renamed": renamed(unrelated)}
        ).items():
            audit(f"{name}, safetensors, {label}", to_safetensors(weights, path), leak)
        model = holding(leak.model, leak.copy)
        np.savez(folder / "suspect.npz", **leak.copy)
        audit(f"{name}, npz", folder / "suspect.npz", leak)
        audit(f"{name}, ONNX", to_onnx(model, leak.data[0][:1], path), leak)
        torch.save(model.state_dict(), path)
        audit(f"{name}, PyTorch", path, leak)


def refusal(_, folder):
    path = folder / "bad"
    path.write_bytes(with_header(HUGE))
    audit("a header that claims 4 TB", path)
    os.truncate(path, limits.MAX_FILE_BYTES + 1)
    audit("a file past the limit", path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("w.npy", "w") as member:
        member.write(npy_header((2**28,)))
        for _ in range(2**10):
            member.write(bytes(2**20))
    audit("an archive that unpacks a thousandfold", path)
    path.write_bytes(
        helper.make_model(GraphProto(initializer=[TensorProto()] * 1000)).SerializeToString() * 50_000
    )
    audit("ONNX with fifty million empty tensors", path)


def main():
    parts = {part.__name__: part for part in (recovery, chance, cost, refusal)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_dir")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=STEPS, help="in place of those of recovery and cost")
    parser.add_argument("--steps", type=int, help="of training, in place of each model's own number")
    parser.add_argument("--seeds", type=int, default=50, help="of chance")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # Weight decay breeds denormals, which are slow.
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.parts:
            parts[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
