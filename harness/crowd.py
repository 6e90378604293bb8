"""A made-up report of a large federation, for the page's layout. Its scores were never measured."""

import random

from fedcip_tracer.report.schema import Leak, LedgerSummary, Source, Thresholds
from fedcip_tracer.verdicts import report_of


def crowded_report(clients=1000, cycles=100, files=3, fraction=0.5, is_named=False):
    rng, members = random.Random(0), tuple(f"client-{index:02}" for index in range(clients))
    leaker = members[-1]
    cohorts = {cycle: tuple(rng.sample(members, int(clients * fraction))) for cycle in range(1, cycles + 1)}
    leaked = rng.sample([cycle for cycle in cohorts if leaker in cohorts[cycle]], files)

    def leak(cycle, accused=()):
        scores = [{name: round(abs(rng.gauss(0, 1.2)), 2) for name in members} for _ in range(2)]
        holders = tuple(sorted(cohorts.get(cycle, members)))
        return Leak(
            name=f"cycle-{cycle}.safetensors",
            sha256=rng.randbytes(32).hex(),
            verdict="named" if accused else "narrowed",
            accused=accused,
            candidates=accused or holders,
            cycle=cycle,
            wmdacc=1.0,
            marks=(),
            holders=holders,
            recipient=None,
            final_scores=scores[0] | dict.fromkeys(accused, 870.0),
            training_scores=scores[1],
            notes=(),
            sources=tuple(Source(member=name, kind="final", score=870, federation="") for name in accused),
            federations=("",),
        )

    leaks = (*map(leak, leaked), *([leak(cycles + 1, (leaker,))] if is_named else []))
    ledger = LedgerSummary(
        commitment=rng.randbytes(32),
        head=rng.randbytes(32),
        entries=sum(map(len, cohorts.values())),
        closed=True,
        members=members,
        revoked=(),
        cohorts=cohorts,
        final_cycle=cycles + 1,
    )
    thresholds = Thresholds(mark_chance=1e-12, final_score=6.9, training_score=7.4)
    return report_of(leaks, [ledger], {"": b""}, thresholds, 1e-6)
