"""One audit, from top to bottom."""

from collections.abc import Iterable
from pathlib import Path

from fedcip_common.marks import DEFAULT_BOUND
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.report import Report
from fedcip_tracer.suspect import load_suspect
from fedcip_tracer.verdicts import judge


def audit(evidence: Evidence, suspects: Iterable[Path], bound: float = DEFAULT_BOUND) -> Report:
    """Measure each suspect against every mark and fingerprint, then judge them together."""
    examiner = Examiner(evidence)
    measurements = (examiner.examine(load_suspect(path, str(path))) for path in suspects)
    return judge(evidence.terms, evidence.ledger, measurements, bound)
