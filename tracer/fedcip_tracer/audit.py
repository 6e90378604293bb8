"""One audit, from top to bottom."""

from collections.abc import Iterable
from pathlib import Path

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_tracer.answers import examine_answers
from fedcip_tracer.evidence import Scope
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.measurement import Measurements
from fedcip_tracer.report.schema import Report
from fedcip_tracer.report.text import printable
from fedcip_tracer.suspect.loading import Suspect, load_suspects
from fedcip_tracer.verdicts import judge


class Auditor:
    """Safe to share between threads."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self._examiners = scope, [Examiner(evidence) for evidence in scope.federations]

    def examine(self, suspect: Suspect) -> Measurements:
        """Against every mark and fingerprint of each federation."""
        return examine_answers(suspect, self._examiners) or tuple(
            examiner.examine(suspect) for examiner in self._examiners
        )

    def audit(self, suspects: Iterable[Suspect], bound: float = DEFAULT_BOUND) -> Report:
        return judge(self.scope, map(self.examine, suspects), bound)


def audit(scope: Scope, suspects: Iterable[Path], bound: float = DEFAULT_BOUND) -> Report:
    """Measure each suspect, then judge them together."""
    return require_examined(Auditor(scope).audit(load_suspects(suspects), bound))


def require_examined(report: Report) -> Report:
    """Raises InputError if a file could not be searched as an audit must."""
    for leak in report.leaks:
        if leak.verdict == "not-examined":
            raise InputError(f"Cannot tell whether {printable(leak.name)} is yours. {' '.join(leak.lacking)}")
    return report
