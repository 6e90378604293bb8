"""One probing, from top to bottom: ask, score, and stop as soon as the evidence suffices."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedcip.plaintext import Plaintext
from fedcip.probing import by_hand, suspects
from fedcip.probing.inputs import form_of, packed
from fedcip.probing.journal import JOURNAL_FILE, Journal
from fedcip.probing.looks import Looks
from fedcip.probing.prober import Prober, surrogate_of
from fedcip.probing.samples import load_samples, public_samples
from fedcip.probing.surrogate import Encode
from fedcip.provisioning import stored_config
from fedcip_client.data.reading import Reading
from fedcip_common import randomness
from fedcip_common.endpoint import Endpoint
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.kits import open_owner_kit
from fedcip_common.references import resolve
from fedcip_tracer.audit import audit
from fedcip_tracer.evidence import open_scope
from fedcip_tracer.patterns import PatternSearch
from fedcip_tracer.report.schema import ProbeReport
from fedcip_tracer.verdicts import check_bound

MOST_QUERIES, MOST_BYTES = 1_000_000, 2**32
BY_HAND = "answers by hand"


@dataclass(frozen=True)
class Options:
    federation: Path
    handovers: Sequence[Path]
    data: Any
    encode: Encode | str | None
    labels: Sequence[str]
    queries: int
    bound: float
    say: Callable[[str], None]


def probe(suspect: Any, out: Path | None, options: Options) -> ProbeReport:
    """The suspect is an Endpoint, a URL, a function or its name, an ONNX file or a sheet of answers."""
    if isinstance(suspect, str) and "://" in suspect:
        suspect = Endpoint(suspect)
    if isinstance(suspect, str | Path) and not Path(suspect).exists() and ":" not in str(suspect):
        raise InputError(f"{suspect} is no URL, no file and no package.module:function.")
    if isinstance(suspect, str | Path) and Path(suspect).suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_answers(Path(suspect), out, options)
    probing = _Probing(options)
    with ExitStack() as stack:
        if isinstance(suspect, Endpoint):
            asked = suspects.of_endpoint(suspect, probing.prober.samples, probing.kit.preparation)
        elif callable(suspect):
            asked = suspects.of_function(suspect)
        elif Path(suspect).exists():
            asked = stack.enter_context(suspects.of_onnx(Path(suspect), probing.prober.surrogate))
        else:
            asked = suspects.of_function(resolve("the suspect", str(suspect)), str(suspect))
        return probing.ask(
            asked, out or options.federation / "probes" / (asked.identity or secrets.token_hex())[:12]
        )


def write_probes(out: Path, options: Options) -> Path:
    """Returns the sheet for their answers."""
    return _Probing(options).write(out)


def read_answers(sheet: Path, out: Path | None, options: Options) -> ProbeReport:
    return _Probing(options).read(sheet, out or sheet.parent)


class _Probing:
    def __init__(self, options: Options) -> None:
        check_bound(options.bound)
        if not 1 <= options.queries <= MOST_QUERIES:
            raise InputError(
                f"The budget must be from 1 to {MOST_QUERIES:,} queries, not {options.queries:,}."
            )
        self._options, self._say, self.kit = options, options.say, open_owner_kit(options.federation)
        self._scope, terms = open_scope([options.federation], options.handovers), self.kit.terms
        (evidence,) = (each for each in self._scope.federations if each.terms == terms)
        config = stored_config(self.kit.folder)
        data = public_samples(config.task) if options.data is None else options.data
        samples = load_samples(data, terms, Reading.of(terms, self.kit.preparation, config.task))
        if options.queries * (size := len(packed(samples[:1]))) > MOST_BYTES:
            raise InputError(
                f"A transcript holds {MOST_BYTES // size:,} such probes. Lower the budget to that."
            )
        model = Plaintext(self.kit, evidence.ledger.history, config, "auto").new_model()
        rng = np.random.default_rng(randomness.source("probes").getrandbits(128))
        self.prober = Prober(
            surrogate_of(model, evidence, options.encode), samples, options.labels or terms.labels, rng
        )
        self._patterns = PatternSearch(evidence)

    def ask(self, suspect: suspects.Suspect, folder: Path) -> ProbeReport:
        with self._opened(folder, suspect.identity or suspect.name) as looks:
            if not looks.is_over:
                self._announce(f"{suspect.name} will be sent up to {looks.queries_left:,} queries", folder)
            try:
                looks.ask(suspect)
            except InputError as error:
                raise InputError(
                    f"{error} All answers so far are kept in {folder}, to go on from."
                ) from error
            return self._report(looks, suspect.name, folder)

    def write(self, folder: Path) -> Path:
        with self._opened(folder, BY_HAND) as looks:
            if looks.is_over:
                raise InputError(
                    f"The probing in {folder} is over. Give its sheet with --answers for the verdict."
                )
            return self._next_sheet(looks, folder)

    def read(self, sheet: Path, folder: Path) -> ProbeReport:
        if not (folder / JOURNAL_FILE).exists():
            raise InputError(
                f"No probes were written to {folder}. Put the sheet back, or name theirs with --out."
            )
        with self._opened(folder, BY_HAND) as looks:
            looks.journal.record(by_hand.read_sheet(sheet, looks.journal.answers()).items())
            if not looks.journal.answered:
                raise InputError(f"{sheet} has no answers yet. Fill in its column `answer`.")
            looks.look()
            if not looks.is_over:
                self._next_sheet(looks, folder)
            return self._report(looks, BY_HAND, folder)

    @contextmanager
    def _opened(self, folder: Path, suspect: str) -> Iterator[Looks]:
        facts = {"federation": self.kit.secrets.commitment.hex(), "suspect": suspect}
        with Journal.opened(folder, form_of(self.prober.samples), facts) as journal:
            if journal.answered:
                self._say(f"Going on from the {journal.answered:,} answers in {folder}.")
            options = self._options
            yield Looks(self.prober, self._patterns, journal, options.queries, options.bound, self._say)

    def _next_sheet(self, looks: Looks, folder: Path) -> Path:
        numbers, batch = looks.pending(by_hand.BLOCK)
        if not numbers:
            raise InputError("The samples give no more probes. Give more samples.")
        sheet = by_hand.write_sheet(folder, numbers, batch, self.kit.preparation)
        self._announce(f"{len(numbers):,} probes wait for answers in {sheet}", folder)
        return sheet

    def _announce(self, what: str, folder: Path) -> None:
        self._say(
            f"{what}. Probes are made from the {len(self.prober.samples):,} samples given, and show them to "
            f"the suspect. The record is kept in {folder}."
        )

    def _report(self, looks: Looks, suspect: str, folder: Path) -> ProbeReport:
        transcript = looks.transcript(suspect)
        path = folder / f"transcript-{len(transcript.record.answers)}.safetensors"
        if not path.exists():
            write_durably(path, transcript.signed(self.kit.terms, self.kit.secrets.signing_key))
        return ProbeReport(
            **dict(audit(self._scope, [path], self._options.bound)), queries=looks.journal.answered
        )
