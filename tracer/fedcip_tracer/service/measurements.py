"""Measures and judges cases under one set of hand-overs, and each file only once."""

from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import version
from threading import Lock

from fedcip_common.errors import InputError
from fedcip_tracer.audit import Auditor
from fedcip_tracer.case import Case, JudgedCase
from fedcip_tracer.measurement import METHOD, Measurement, Measurements
from fedcip_tracer.report.schema import Report
from fedcip_tracer.service.database import Database
from fedcip_tracer.service.federations import Holdings
from fedcip_tracer.service.storage import SuspectStore
from fedcip_tracer.suspect.loading import Suspect
from fedcip_tracer.verdicts import judge

CACHED_REPORTS = 256


class MeasurementCache:
    def __init__(
        self, holdings: Holdings, database: Database, suspects: SuspectStore, workers: Executor
    ) -> None:
        self.holdings, self._database, self._suspects, self._workers = holdings, database, suspects, workers
        self._auditor = Auditor(holdings.scope)
        self._basis = f"{version('fedcip')}/{METHOD}/{holdings.basis}"
        self._futures: dict[str, Future[Measurements]] = {}
        self._lock = Lock()
        self.lost: set[str] = set()
        """The digests of the stored files that were needed and could not be read."""
        self._report = lru_cache(CACHED_REPORTS)(self._judge)

    def examine(self, suspect: Suspect) -> Measurements:
        """Waits for one of the workers, whose number bounds the memory that audits take."""
        return self._workers.submit(self._auditor.examine, suspect).result()

    def remember(self, measurements: Measurements) -> None:
        self._database.save_measurements(measurements, self._basis)
        self._futures.pop(sha256 := measurements[0].sha256, None)
        if sha256 in self.lost:
            self.lost.discard(sha256)
            self._report.cache_clear()

    def unmeasured(self, case: Case) -> int:
        """How many of the case's files are still to be measured. Those are started on."""
        return sum(not self._measure(file.sha256, file.name).done() for file in case.counted)

    def judged(self, case: Case) -> JudgedCase:
        files = tuple((file.sha256, file.name) for file in case.counted)
        return JudgedCase(**dict(case), report=self._report(files, case.bound))

    def _judge(self, files: tuple[tuple[str, str], ...], bound: float) -> Report:
        futures = {sha256: self._measure(sha256, name) for sha256, name in files}
        for sha256, future in futures.items():
            if future.exception():  # Now that it is about to be reported, the next request may try again.
                self._futures.pop(sha256, None)
        examined = ([replace(each, name=name) for each in futures[sha256].result()] for sha256, name in files)
        return judge(self.holdings.scope, examined, bound)

    def _measure(self, sha256: str, name: str) -> Future[Measurements]:
        with self._lock:
            if future := self._futures.get(sha256):
                return future
            if saved := self._database.measurements(sha256, self._basis):
                future = Future()
                future.set_result(saved)
            else:
                future = self._workers.submit(self._measure_again, sha256, name)
            self._futures[sha256] = future
            return future

    def _measure_again(self, sha256: str, name: str) -> Measurements:
        try:
            measurements = self._auditor.examine(self._suspects.load(sha256, name))
        except InputError as error:
            self.lost.add(sha256)
            return (Measurement(name, sha256, lacking=[str(error)]),) * len(self.holdings.held)
        self._database.save_measurements(measurements, self._basis)
        return measurements
