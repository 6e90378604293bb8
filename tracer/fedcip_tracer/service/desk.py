"""Everything that an auditor can have done, with nothing of HTTP. Safe to share between threads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path, PurePosixPath
from shutil import rmtree
from threading import Lock

from fedcip_common.errors import InputError
from fedcip_common.files import flush_folder, locked
from fedcip_common.kits import OwnerKit
from fedcip_tracer.bundle import make_bundle
from fedcip_tracer.case import Case, JudgedCase
from fedcip_tracer.evidence import find_handover, open_owner_kit
from fedcip_tracer.report import Report
from fedcip_tracer.service.bench import Bench
from fedcip_tracer.service.database import Database, FileRecord
from fedcip_tracer.service.errors import NotFoundError
from fedcip_tracer.service.handovers import Handovers
from fedcip_tracer.service.messages import CaseSummary, HeldLedger, NewCase
from fedcip_tracer.service.shelf import Shelf, Upload
from fedcip_tracer.verdicts import check_bound, judge

DATABASE_FILE = "cases.sqlite"
INCOMING = "incoming"


class Desk:
    def __init__(
        self, kit: OwnerKit, store: Path, handovers: Handovers, database: Database, workers: Executor
    ) -> None:
        self._kit, self._handovers, self._workers = kit, handovers, workers
        self.database, self.incoming = database, store / INCOMING
        self._shelf, self._lock = Shelf(store / "suspects"), Lock()
        self._bench = Bench(handovers.newest(), database, self._shelf, workers)

    def bench(self, cite: bool = False) -> Bench:
        """Under the newest hand-over."""
        with self._lock:
            held = self._handovers.cite() if cite else self._handovers.newest()
            if held is not self._bench.held:
                self._bench = Bench(held, self.database, self._shelf, self._workers)
            return self._bench

    def audit(self, uploads: Sequence[Upload], bound: float) -> Report:
        """Keeps nothing."""
        bench = self.bench()
        measurements = (bench.examine(upload.load()) for upload in uploads)
        return judge(self._kit.terms, bench.held.evidence.ledger, measurements, bound)

    def open_case(self, new: NewCase, auditor: str) -> int:
        check_bound(new.bound)
        return self.database.open_case(new, auditor)

    def case(self, number: int) -> JudgedCase:
        return self.bench().judged(self.database.case(number))

    def cases(self) -> list[CaseSummary]:
        bench = self.bench()
        return [_summary(bench, case) for case in self.database.cases()]

    def add(self, number: int, uploads: Sequence[Upload], note: str, auditor: str) -> list[FileRecord]:
        """All the files or none. Each is on disk before the record names it."""
        bench = self.bench()
        measurements = [bench.examine(upload.load()) for upload in uploads]
        files = []
        for upload, measurement in zip(uploads, measurements, strict=True):
            files.append(FileRecord(measurement.sha256, upload.name, upload.size))
            self._shelf.keep(upload, measurement.sha256)
            bench.remember(measurement)
        self.database.record(number, "added", files, note, auditor)
        return files

    def withdraw(self, number: int, sha256: str, note: str, auditor: str) -> None:
        file = next((file for file in self.database.case(number).files if file.sha256 == sha256), None)
        if file is None:
            raise NotFoundError(f"Case {number} has no file whose SHA-256 is {sha256!r:.70}.")
        if not file.withdrawn:
            self.database.record(
                number, "withdrawn", [FileRecord(sha256, file.name, file.size)], note, auditor
            )

    def bundle(self, number: int) -> bytes:
        case = self.database.case(number)
        if not case.counted:
            raise InputError(f"Case {number} has no file that counts, so there is no evidence to sign.")
        bench = self.bench(cite=True)
        return make_bundle(self._kit, bench.held.folder, bench.held.evidence.owners_copy, bench.judged(case))

    def ledger(self) -> HeldLedger:
        evidence = self.bench().held.evidence
        ledger = evidence.ledger
        return HeldLedger(
            commitment=ledger.opening.commitment,
            head=ledger.head.digest,
            entries=ledger.head.entries,
            closed=ledger.history.closing is not None,
            members=len(ledger.history.members),
            has_owners_copy=evidence.owners_copy is not None,
            problem=self._handovers.problem,
        )

    def bring_in(self, uploads: Sequence[Upload]) -> HeldLedger:
        files = {PurePosixPath(upload.name).name: upload.path for upload in uploads}
        with self._lock:
            self._handovers.bring_in(files, Path.rename)
        self.cases()  # Starts judging them again.
        return self.ledger()


def _summary(bench: Bench, case: Case) -> CaseSummary:
    try:
        report = None if bench.unmeasured(case) else bench.judged(case).report
    except InputError:  # The case's own page says which file is damaged.
        report = None
    return CaseSummary(
        id=case.id,
        title=case.title,
        opened=case.opened,
        files=len(case.counted),
        verdict=report.verdict if report else None,
        candidates=report.candidates if report else (),
    )


@contextmanager
def open_desk(federation: Path, handover: Path | None, store: Path, workers: int) -> Iterator[Desk]:
    """Writes nowhere but in `store`."""
    kit = open_owner_kit(federation)
    try:
        store.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot keep cases in {store}: {error.strerror}. Choose another --store."
        ) from error
    with ExitStack() as stack:
        stack.enter_context(
            locked(store, f"Another tracer is using {store}. Stop it, or choose another --store.")
        )
        if (store / INCOMING).exists() and not (store / DATABASE_FILE).exists():
            raise InputError(
                f"{store} has a folder {INCOMING}, but no {DATABASE_FILE}. Choose an empty --store."
            )
        database = stack.enter_context(closing(Database(store / DATABASE_FILE)))
        rmtree(store / INCOMING, ignore_errors=True)  # Uploads that a crash cut short.
        (store / INCOMING).mkdir(0o700)
        handovers = Handovers(
            kit, store / "handovers", store / INCOMING, lambda: handover or find_handover(federation)
        )
        pool = ThreadPoolExecutor(workers, "examiner")
        stack.callback(pool.shutdown, cancel_futures=True)
        desk = Desk(kit, store, handovers, database, pool)
        flush_folder(store)
        flush_folder(store.absolute().parent)
        yield desk
