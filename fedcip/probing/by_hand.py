"""For a suspect with no API: probes as ordinary files, and their answers from a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedcip.probing.answers import read_answer
from fedcip.probing.inputs import Batch, as_image, is_image
from fedcip_client.data.preparing import record_of
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.preparation import Preparation
from fedcip_textwm.documents import as_cell
from fedcip_textwm.labels import spelling
from fedcip_textwm.reading import read_columns
from fedcip_tracer.transcripts import Answer

BLOCK = 256
"""Probes in one sheet."""
ANSWER_NAMES = ("answer", "label", "prediction")


def write_sheet(folder: Path, numbers: Sequence[int], batch: Batch, preparation: Preparation | None) -> Path:
    """A table's rows stand in the sheet, and other probes in files beside it. No sheet is overwritten."""
    header, rows = ["probe", "answer"], []
    if batch.ndim == 2:
        header += _record(batch[0], preparation)
    for number, probe in zip(numbers, batch, strict=True):
        path, values = folder / f"probe-{number:05}", []
        if batch.dtype == object:
            (path := path.with_suffix(".txt")).write_text(probe, "utf-8")
        elif batch.ndim == 2:
            values = list(_record(probe, preparation).values())
        elif is_image(batch):
            as_image(probe).save(path := path.with_suffix(".png"))
        else:
            np.save(path := path.with_suffix(".npy"), probe)
        rows.append([path.name, "", *values])
    sheet = folder / f"answers-{numbers[0]:05}.csv"
    if not sheet.exists():
        csv.writer(file := io.StringIO()).writerows([map(as_cell, header), *rows])
        write_durably(sheet, file.getvalue().encode(), overwrite=False)
    return sheet


def _record(probe: Batch, preparation: Preparation | None) -> dict[str, str]:
    record = record_of(probe, preparation) if preparation else {f"x{n}": each for n, each in enumerate(probe)}
    return {
        name: as_cell(value or "")
        if value is None or isinstance(value, str)
        else np.format_float_positional(value, trim="-")
        for name, value in record.items()
    }


def read_sheet(path: Path, known: Mapping[int, Answer | None]) -> dict[int, Answer]:
    """`known` has every probe, with its answer if one has been scored. Blank answers are still to come."""
    found: dict[int, Answer] = {}
    spelt = {spelling(each.label): each.label for each in known.values() if each}
    for name, label in read_columns(path, ("probe",), ANSWER_NAMES):
        match = re.fullmatch(r"(?:probe-)?(\d{1,9})(?:\.\w+)?", name.casefold())
        if not match or (number := int(match[1])) not in known:
            raise InputError(f"{path} has a row for {name!r:.60}, which is no probe of this folder's.")
        if label:
            label = re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", label)
            answer = found.setdefault(number, read_answer(spelt.setdefault(spelling(label), label)))
            if spelling((before := known[number] or answer).label) != spelling(label):
                raise InputError(
                    f"{path} answers {name} with {label!r:.60}, and it has been answered with "
                    f"{before.label!r:.60}. The bound holds only if no answer changes."
                )
    return found
