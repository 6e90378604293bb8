"""Everything that an auditor can have done, with nothing of HTTP. Safe to share between threads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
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
from fedcip_tracer.service.actions import FROM_FOLDER
from fedcip_tracer.service.database import Database, FileRecord
from fedcip_tracer.service.errors import ConflictError, NotFoundError
from fedcip_tracer.service.federations import Federations
from fedcip_tracer.service.handovers import cite, handover_files
from fedcip_tracer.service.measurements import MeasurementCache
from fedcip_tracer.service.schemas import CaseChange, CaseSummary, HeldLedger, NewCase
from fedcip_tracer.service.storage import SuspectStore
from fedcip_tracer.service.uploads import Received
from fedcip_tracer.suspect.files import sniff
from fedcip_tracer.suspect.loading import load
from fedcip_tracer.verdicts import check_bound, judge

DATABASE_FILE = "cases.sqlite"
INCOMING = "incoming"


class CaseService:
    def __init__(self, store: Path, federations: Federations, database: Database, workers: Executor) -> None:
        self._federations, self._workers = federations, workers
        self.database, self.incoming = database, store / INCOMING
        self._suspects, self._lock = SuspectStore(store / "suspects", self.incoming), Lock()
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

    def audit(self, received: Received, bound: float) -> Report:
        """Keeps nothing."""
        cache = self.cache()
        examined = (cache.examine(load(upload)) for upload in received.suspects())
        return require_examined(judge(cache.holdings.scope, examined, bound))

    def open_case(self, new: NewCase, auditor: str) -> int:
        check_bound(new.bound)
        return self.database.open_case(new, auditor)

    def case(self, number: int) -> JudgedCase:
        return self.cache().judged(self.database.case(number))

    def cases(self) -> list[CaseSummary]:
        cache = self.cache()
        return [_summary(cache, case) for case in self.database.cases()]

    def change(self, number: int, change: CaseChange, auditor: str) -> list[str]:
        """Returns what was done."""
        case, done = self.database.case(number), []
        if change.closed not in (None, case.closed):
            done.append("closed" if change.closed else "reopened")
        if change.title not in (None, case.title):
            done.append("renamed")
        for kind in done:
            self.database.change(case, kind, auditor, change.title or case.title)
        return done

    def still_open(self, number: int) -> Case:
        if (case := self.database.case(number)).closed:
            raise ConflictError(f"Case {number} is closed. Reopen it first.")
        return case

    def add(self, number: int, received: Received, auditor: str) -> list[FileRecord]:
        """All the files or none. Each is on disk before the record names it."""
        cache, uploads = self.cache(), received.suspects()
        examined = [cache.examine(load(upload)) for upload in uploads]
        files = []
        for upload, measurements in zip(uploads, examined, strict=True):
            size = sum(path.stat().st_size for path in upload.files.values())
            files.append(FileRecord(measurements[0].sha256, upload.name, size))
            self._suspects.keep(upload, measurements[0].sha256)
            cache.remember(measurements)
        self.database.record(number, "added", files, received.note, auditor)
        return files

    def withdraw(self, number: int, sha256: str, note: str, auditor: str) -> FileRecord:
        file = next((file for file in self.still_open(number).files if file.sha256 == sha256), None)
        if file is None:
            raise NotFoundError(f"Case {number} has no file whose SHA-256 is {sha256!r:.70}.")
        record, last = FileRecord(sha256, file.name, file.size), file.events[-1]
        if not file.withdrawn or (note and (last.note, last.auditor) != (note, auditor)):
            self.database.record(number, "withdrawn", [record], note, auditor)
        return record

    def bundle(self, number: int) -> bytes:
        case = self.database.case(number)
        if not case.counted:
            raise InputError(f"Case {number} has no file that counts, so there is no evidence to sign.")
        cache = self.cache(citing=True)
        judged = cache.judged(case)
        if lost := [file.name for file in case.counted if file.sha256 in cache.lost]:
            raise InputError(f"The tracer's copy of {lost[0]} is missing or damaged. Add it again first.")
        sources = [(held.kit, held.folder) for held in cache.holdings.held]
        return make_bundle(sources, cache.holdings.scope, judged)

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

    def bring_in(self, given: Sequence[tuple[str, Path]]) -> HeldLedger:
        """A hand-over's files, or the one file in which it travelled."""
        with ExitStack() as stack:
            files, (name, path) = dict(given), given[0]
            if len(given) == 1 and sniff(path) == "zip":
                files = handover_files(stack.enter_context(unpacked(path, name)))
            with self._lock:
                kit, news = self._federations.bring_in(files)
        self.cases()  # Starts judging them again.
        held = next(held for held in self.ledgers() if held.commitment == kit.secrets.commitment)
        return held.model_copy(update={"news": tuple(news)})


def _summary(cache: MeasurementCache, case: Case) -> CaseSummary:
    report = None if cache.unmeasured(case) else cache.judged(case).report
    return CaseSummary(
        id=case.id,
        title=case.title,
        opened=case.opened,
        files=len(case.counted),
        verdict=report.verdict if report else None,
        candidates=report.candidates if report else (),
        closed=case.closed,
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
        federations = Federations(
            folders,
            given,
            store,
            store / INCOMING,
            lambda news: database.log("The tracer", "", FROM_FOLDER, 200, " ".join(news)),
        )
        pool = ThreadPoolExecutor(workers, "examiner")
        stack.callback(pool.shutdown, cancel_futures=True)
        service = CaseService(store, federations, database, pool)
        flush(store)
        flush(store.absolute().parent)
        yield service
