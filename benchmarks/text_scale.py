"""Time and peak memory of the whole `fedcip text make` command, as the data grows.

    python benchmarks/text_scale.py DATA... [--sizes 500 50000 500000]

Past the documents at hand, each further pass over them ends every seventh word with its own suffix, so the
new documents are no duplicates and the vocabulary keeps growing.
"""

import argparse
import os
import sys
import tempfile
import time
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 50_000, 500_000])
    arguments = parser.parse_args()
    texts, labels = zip(
        *(row for path in arguments.data for row in zip(*read(path), strict=True)), strict=True
    )
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data.csv")
            write_csv(data, grown(texts, size), (labels[index % len(labels)] for index in range(size)))
            command = [sys.executable, "-m", "fedcip", "text", "make", str(data), "--out", f"{folder}/out"]
            start = time.perf_counter()
            quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
            _, status, usage = os.wait4(
                os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
            )
            if status:
                sys.exit(f"The command failed on {size:,} documents.")
            print(
                f"{size:>9,} documents, {data.stat().st_size / 1e6:.0f} MB: "
                f"{time.perf_counter() - start:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} CPU s, "
                f"{usage.ru_maxrss / 1e3:.0f} MB at the peak",
                flush=True,
            )


if __name__ == "__main__":
    main()
