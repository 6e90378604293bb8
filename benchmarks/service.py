"""Times the tracer's service as its users meet it, and watches its memory.

    python -m benchmarks.service [--model mlp] [--gigabytes 4.5]

Memory is the peak of what the service and its readers hold, without files that are only mapped.
"""

import argparse
import io
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import safetensors.numpy

from fedcip.attacks.disguise import disguise
from fedcip_tracer.report.html import render_report
from harness.crowd import crowded_report
from harness.federations import final_copy, history, owner, trained
from harness.service import TOKEN, as_command, ok


def private_bytes(process):
    total = 0
    for each in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            memory = each.memory_info()
            total += memory.rss - memory.shared
    return total


@contextmanager
def watched(label, tracer):
    process, done, waits, sizes = psutil.Process(tracer.process.pid), Event(), [], []

    def watch():
        while not waits or not done.wait(0.02):
            sizes.append(private_bytes(process))
            start = time.perf_counter()
            ok(stranger.get("/health"))
            waits.append(1000 * (time.perf_counter() - start))

    with tracer.stranger() as stranger, ThreadPoolExecutor(1) as pool:
        watcher, start, cpu = pool.submit(watch), time.perf_counter(), sum(process.cpu_times()[:4])
        try:
            yield
        finally:
            seconds, cpu = time.perf_counter() - start, sum(process.cpu_times()[:4]) - cpu
            done.set()
        watcher.result()
    print(
        f"{label:<50} {seconds:6.2f} s {cpu:6.2f} CPU s {max(sizes) / 2**20:5.0f} MiB   "
        f"/health: median {statistics.median(waits):3.0f} ms, worst {max(waits):4.0f} ms",
        flush=True,
    )


def send(tracer, path, route="/api/audits"):
    with path.open("rb") as file:
        return tracer.post(route, files={"files": file})


def padded(source, path, size):
    """The same model with a tensor of zeros after it, in a sparse file."""
    content = source.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    header["padding"] = {"dtype": "U8", "shape": [size], "data_offsets": [len(data), len(data) + size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + data)
        file.truncate(file.tell() + size)
    return path


def hostile_files(leak, folder):
    yield "a file past the limit", padded(leak, folder / "past", 9 * 2**30)
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**6] * 2, "data_offsets": [0, 4 * 10**12]}})
    (folder / "header").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    yield "a header that claims 4 TB", folder / "header"
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("w.npy", "w") as member:
        np.save(member, np.broadcast_to(np.uint8(0), 2**30))
    (folder / "bomb").write_bytes(bomb.getvalue())
    yield "an archive of 1 MB that unpacks to 1 GiB", folder / "bomb"


def measure(tracer, federation, folder, gigabytes):
    names = list(history(federation).members)
    leak, turns = final_copy(federation, names[0]), [names[index % len(names)] for index in range(20)]
    symmetries, disguised = owner(federation).terms.symmetries, folder / "disguised"
    weights = disguise(safetensors.numpy.load_file(leak), symmetries, np.random.default_rng(0))
    safetensors.numpy.save_file({name: values.copy() for name, values in weights.items()}, disguised)

    for label, path in (
        (f"one audit of {leak.stat().st_size / 1e6:.1f} MB", leak),
        ("a disguised one", disguised),
    ):
        with watched(label, tracer):
            assert ok(send(tracer, path))["accused"] == names[:1]
    with watched("fedcip trace --url", tracer):
        command = [sys.executable, "-m", "fedcip", "trace", leak, "--url", tracer.url]
        subprocess.run(
            command, env=os.environ | {"FEDCIP_TRACER_TOKEN": TOKEN}, check=True, capture_output=True
        )
    with watched("twenty audits at once", tracer), ThreadPoolExecutor(20) as pool:
        answers = pool.map(lambda name: ok(send(tracer, final_copy(federation, name)))["accused"], turns)
        assert list(answers) == [[name] for name in turns]

    case = tracer.open_case()
    with watched("adding a file to a case", tracer):
        ok(send(tracer, leak, f"/api/cases/{case}/files"))
    for label, route in (("its page", f"/cases/{case}"), ("its bundle", f"/api/cases/{case}/bundle")):
        with watched(label, tracer):
            tracer.get(route).raise_for_status()
    if gigabytes:
        large = padded(leak, folder / "large", int(gigabytes * 1e9))
        with watched(f"adding a file of {gigabytes:g} GB", tracer):
            assert ok(send(tracer, large, f"/api/cases/{case}/files"))["report"]["leaks"][1]["accused"]
        for label, path in hostile_files(leak, folder):
            with watched(f"refusing {label}", tracer):
                assert send(tracer, path).status_code in (400, 413)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--gigabytes", type=float, default=4.5, help="0 skips large and hostile files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        federation = trained(
            folder / "run",
            task={"model": options.model},
            federation={"rounds": 2},
            training={"learning-rate": 0.01},
        )
        start = time.perf_counter()
        with as_command(federation, folder / "store") as tracer:
            ok(tracer.get("/health"))
            print(f"{'starting':<50} {time.perf_counter() - start:6.2f} s")
            measure(tracer, federation, folder, options.gigabytes)
    report, start = crowded_report(is_named=True), time.perf_counter()
    size = len(render_report(report))
    print(f"A page of 1,000 members and 100 cycles: {time.perf_counter() - start:.2f} s, {size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
