"""Everything that an auditor can have done, with nothing of HTTP. Safe to share between threads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path, PurePosixPath
from shutil import rmtree
from threading import Lock

from fedcip_common.errors import InputError
from fedcip_common.files import flush, locked
from fedcip_common.kit.handover import unpacked
from fedcip_common.kit.kits import open_owner_kit
from fedcip_tracer.audit import require_examined
from fedcip_tracer.bundle.archive import make_bundle
from fedcip_tracer.case import Case, JudgedCase
from fedcip_tracer.report.schema import Report
from fedcip_tracer.service.database import Database, FileRecord
from fedcip_tracer.service.errors import NotFoundError
from fedcip_tracer.service.federations import Federations
from fedcip_tracer.service.handovers import cite, handover_files
from fedcip_tracer.service.measurements import MeasurementCache
from fedcip_tracer.service.schemas import CaseSummary, HeldLedger, NewCase
from fedcip_tracer.service.storage import SuspectStore, Upload
from fedcip_tracer.suspect.files import sniff
from fedcip_tracer.verdicts import check_bound, judge

DATABASE_FILE = "cases.sqlite"
INCOMING = "incoming"


class CaseService:
    def __init__(self, store: Path, federations: Federations, database: Database, workers: Executor) -> None:
        self._federations, self._workers = federations, workers
        self.database, self.incoming = database, store / INCOMING
        self._suspects, self._lock = SuspectStore(store / "suspects"), Lock()
        self._cache = MeasurementCache(federations.newest(), database, self._suspects, workers)

    def cache(self, citing: bool = False) -> MeasurementCache:
        """Under the newest hand-overs."""
        with self._lock:
            holdings = self._federations.newest()
            if holdings.basis != self._cache.holdings.basis:
                self._cache = MeasurementCache(holdings, self.database, self._suspects, self._workers)
            for held in holdings.held if citing else ():
                cite(held)
            return self._cache

    def audit(self, uploads: Sequence[Upload], bound: float) -> Report:
        """Keeps nothing."""
        cache = self.cache()
        examined = (cache.examine(upload.load()) for upload in uploads)
        return require_examined(judge(cache.holdings.scope, examined, bound))

    def open_case(self, new: NewCase, auditor: str) -> int:
        check_bound(new.bound)
        return self.database.open_case(new, auditor)

    def case(self, number: int) -> JudgedCase:
        return self.cache().judged(self.database.case(number))

    def cases(self) -> list[CaseSummary]:
        cache = self.cache()
        return [_summary(cache, case) for case in self.database.cases()]

    def add(self, number: int, uploads: Sequence[Upload], note: str, auditor: str) -> list[FileRecord]:
        """All the files or none. Each is on disk before the record names it."""
        cache = self.cache()
        examined = [cache.examine(upload.load()) for upload in uploads]
        files = []
        for upload, measurements in zip(uploads, examined, strict=True):
            files.append(FileRecord(measurements[0].sha256, upload.name, upload.size))
            self._suspects.keep(upload, measurements[0].sha256)
            cache.remember(measurements)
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
        cache = self.cache(citing=True)
        sources = [(held.kit, held.folder) for held in cache.holdings.held]
        return make_bundle(sources, cache.holdings.scope, cache.judged(case))

    def ledgers(self) -> list[HeldLedger]:
        holdings = self.cache().holdings
        with self._lock:
            problems = [self._federations.problem(held.kit) for held in holdings.held]
        return [
            HeldLedger(
                name=evidence.name,
                commitment=evidence.ledger.opening.commitment,
                head=evidence.ledger.head.digest,
                entries=evidence.ledger.head.entries,
                closed=evidence.ledger.history.closing is not None,
                members=len(evidence.ledger.history.members),
                has_owners_copy=evidence.owners_copy is not None and evidence.copy_is_current,
                problem=problem,
            )
            for evidence, problem in zip(holdings.scope.federations, problems, strict=True)
        ]

    def bring_in(self, uploads: Sequence[Upload]) -> HeldLedger:
        """A hand-over's files, or the one file in which it travelled."""
        with ExitStack() as stack:
            files = {PurePosixPath(upload.name).name: upload.path for upload in uploads}
            if len(uploads) == 1 and sniff(uploads[0].path) == "zip":
                files = handover_files(stack.enter_context(unpacked(uploads[0].path, uploads[0].name)))
            with self._lock:
                commitment = self._federations.bring_in(files).secrets.commitment
        self.cases()  # Starts judging them again.
        return next(held for held in self.ledgers() if held.commitment == commitment)


def _summary(cache: MeasurementCache, case: Case) -> CaseSummary:
    try:
        report = None if cache.unmeasured(case) else cache.judged(case).report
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
def open_service(
    folders: Sequence[Path], handovers: Sequence[Path], store: Path, workers: int
) -> Iterator[CaseService]:
    """Writes nowhere but in `store`."""
    for folder in folders:
        open_owner_kit(folder)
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
        given = [stack.enter_context(unpacked(handover)) for handover in handovers]
        federations = Federations(folders, given, store, store / INCOMING)
        pool = ThreadPoolExecutor(workers, "examiner")
        stack.callback(pool.shutdown, cancel_futures=True)
        service = CaseService(store, federations, database, pool)
        flush(store)
        flush(store.absolute().parent)
        yield service
