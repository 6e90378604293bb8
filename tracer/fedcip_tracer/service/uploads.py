"""Streams a multipart body to disk, once. Starlette's own parser would spool it elsewhere first."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import disk_usage, rmtree
from tempfile import mkdtemp
from typing import BinaryIO

from anyio import CancelScope
from fastapi import HTTPException, Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.concurrency import run_in_threadpool

from fedcip_common.errors import InputError
from fedcip_tracer.service.schemas import MAX_NOTE, lines, one_line
from fedcip_tracer.suspect.contents import add
from fedcip_tracer.suspect.files import sibling
from fedcip_tracer.suspect.limits import MAX_FILES, MIB
from fedcip_tracer.suspect.parts import Parts, blaming, counted, joined, with_named

FRAMING_BYTES = MIB
"""What a body may have besides its files."""
SPARE_BYTES = 64 * MIB
"""Of the disk, left free for the database."""


@dataclass(frozen=True)
class Received:
    groups: list[list[tuple[str, Path]]]
    """Each is a loose file, or files that were sent as one, with their names."""
    note: str

    @property
    def files(self) -> list[tuple[str, Path]]:
        return [file for group in self.groups for file in group]

    def suspects(self) -> list[Parts]:
        """As the command would group these files."""
        return joined([self._loose(*each[0]) if len(each) == 1 else _as_one(each) for each in self.groups])

    def _loose(self, name: str, path: Path) -> Parts:
        files = dict(self.files)
        with blaming(name):
            return with_named(name, path, lambda other: files.get(sibling(name, other)))


def _as_one(group: list[tuple[str, Path]]) -> Parts:
    """Named after their folder, if they have one."""
    folder, files = min(group)[0].partition("/")[0], dict[str, Path]()
    for name, path in group:
        add(files, name.removeprefix(f"{folder}/"), path)
    is_folder = folder and all(name.startswith(f"{folder}/") for name, _ in group)
    return Parts(folder if is_folder else counted(min(group)[0], len(group)), files)


@asynccontextmanager
async def receive(request: Request, incoming: Path, limit: int) -> AsyncIterator[Received]:
    """The files are deleted on leaving, unless they have been moved."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or b"boundary" not in options:
        raise InputError("Send the files as multipart/form-data, in a field named `files`.")
    request.state.body_limit = limit + FRAMING_BYTES
    length = int(request.headers.get("content-length", 0))
    if disk_usage(incoming).free - SPARE_BYTES < length <= limit:
        raise HTTPException(507, f"The tracer's disk has no room for {length:,} bytes.")
    form = _Form(Path(mkdtemp(dir=incoming)))
    try:
        parser = form.parser(options[b"boundary"])
        pending = bytearray()
        async for chunk in request.stream():
            pending += chunk
            if len(pending) >= MIB or not chunk:  # The stream ends with an empty chunk.
                await run_in_threadpool(parser.write, bytes(pending))
                pending.clear()
        yield await run_in_threadpool(form.finish)
    except FormParserError as error:
        raise InputError(f"The multipart body is malformed: {one_line(str(error))}.") from error
    finally:
        with CancelScope(shield=True):
            await run_in_threadpool(form.discard)


class _Form:
    """A `files` part is a loose file. All parts with the same name that starts `shards` are one suspect."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._parts, self._is_whole = folder, 0, False
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._note = bytearray()
        self._file: BinaryIO | None = None
        self._suspects: dict[object, list[tuple[str, Path]]] = {}

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._write,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        field, name = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        self._parts += 1
        if self._parts > MAX_FILES + 1:  # And a note.
            raise InputError(f"A request may hold at most {MAX_FILES:,} files.")
        if field == "files" or field.startswith("shards"):
            path = self._folder / f"part-{self._parts}"
            self._file = path.open("xb")
            group = self._parts if field == "files" else field
            self._suspects.setdefault(group, []).append(
                (one_line(name.replace("%22", '"')), path)
            )  # As browsers write it.
        elif field != "note":
            raise InputError(f"There is no field {field!r:.50}. The fields are `files`, `shards` and `note`.")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(memoryview(data)[start:end])
        elif len(self._note) <= 4 * MAX_NOTE:
            self._note += data[start:end]

    def _end_part(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _end(self) -> None:
        self._is_whole = True

    def finish(self) -> Received:
        if not self._is_whole:
            raise InputError("The multipart body was cut short.")
        if len(note := self._note.decode(errors="replace")) > MAX_NOTE:
            raise InputError(f"A note may have at most {MAX_NOTE:,} characters.")
        # A browser sends an empty part for an input in which nothing was chosen.
        groups = [
            [(name or "unnamed", path) for name, path in files if name or path.stat().st_size]
            for files in self._suspects.values()
        ]
        if not any(groups):
            raise InputError("The request holds no file. Send one in a field named `files`.")
        return Received(list(filter(None, groups)), lines(note))

    def discard(self) -> None:
        rmtree(self._folder)
        self._end_part()
