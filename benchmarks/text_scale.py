"""Time and peak memory of each whole `fedcip text` command, as the data grows, and of the Python calls.

    python benchmarks/text_scale.py DATA... [--sizes 500 50000 500000]

Past the documents at hand, each further pass over them ends every seventh word with its own suffix, so the
new documents are no duplicates and the vocabulary keeps growing. Those sizes only time `make`.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import cycle, islice
from pathlib import Path

from fedcip_textwm.documents import write_csv
from fedcip_textwm.reading import read


def grown(texts, size):
    for index in range(size):
        turn, row = divmod(index, len(texts))
        words = texts[row].split(" ")
        if turn:
            words[turn % 7 :: 7] = [f"{word}{turn}" for word in words[turn % 7 :: 7]]
        yield " ".join(words)


class Constant(BaseHTTPRequestHandler):
    """A classifier that takes no time, so that only the asking is timed."""

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["texts"]
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"labels": [self.server.label] * len(texts)}).encode())


def command(name, *arguments):
    line = [sys.executable, "-m", "fedcip", "text", *map(str, arguments)]
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(line[0], line, os.environ, file_actions=quiet), 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"This failed: {' '.join(line)}")
    print(
        f"  {name:15} {usage.ru_utime + usage.ru_stime:6.1f} CPU s, {time.perf_counter() - start:6.1f} s, "
        f"{usage.ru_maxrss / 1e3:.0f} MB at the peak",
        flush=True,
    )


def calls(texts, labels):
    from fedcip import text  # Only now, since a child's peak memory starts from its parent's.

    def timed(work, *arguments):
        start = time.process_time()
        result = work(*arguments)
        print(f"  text.{work.__name__:10} {time.process_time() - start:6.2f} CPU s", flush=True)
        return result

    marked = timed(text.make, texts, labels)
    timed(text.verify, marked.triggers, timed(text.train, marked.texts, marked.labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 50_000, 500_000])
    arguments = parser.parse_args()
    rows = [row for path in arguments.data for row in zip(*read(path), strict=True)]
    random.Random(0).shuffle(rows)
    texts, labels = zip(*rows, strict=True)
    server = HTTPServer(("127.0.0.1", 0), Constant)
    server.label, url = labels[0], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as name:
            out = Path(name)
            write_csv(out / "data.csv", grown(texts, size), islice(cycle(labels), size))
            print(f"{size:,} documents, {(out / 'data.csv').stat().st_size / 1e6:.1f} MB")
            command("make", "make", out / "data.csv", "--out", out)
            if size <= len(texts):
                command("train", "train", out / "train.csv", "--out", out / "model")
                command("verify --model", "verify", out / "triggers.json", "--model", out / "model")
                command("verify --url", "verify", out / "triggers.json", "--url", url)
    for size in arguments.sizes:
        if size <= len(texts):
            print(f"{size:,} documents, from Python")
            calls(texts[:size], labels[:size])


if __name__ == "__main__":
    main()
