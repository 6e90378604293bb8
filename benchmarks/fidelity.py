"""Accuracy with and without protection, and WMdacc in every round: python -m benchmarks.fidelity"""

from benchmarks.federations import (
    NETWORKS,
    accuracy,
    federation,
    final_accuracy,
    parser,
    plaintext_twin,
    spread,
)
from fedcip_common.kit.progress import read_metrics
from harness.federations import final_copy, history, owner, trace

SCHEDULES = {
    "cycles-of-1": {"federation": {"cycle-rounds": 1}},
    "unequal": {"task": {"partition": "dirichlet", "concentration": 0.1}},
    "few-labels": {"task": {"partition": "labels"}, "federation": {"cycle-rounds": 1}},
    "cohorts-of-50": {"federation": {"clients": 100, "rounds": 12}},
    "unequal-50": {
        "task": {"partition": "dirichlet", "concentration": 0.1},
        "federation": {"clients": 100, "rounds": 12, "cycle-rounds": 1},
    },
}


def lowest_wmdacc(folder):
    """As the tracer reads it in a model delivered in each round, and in a final copy."""
    schedule, models = owner(folder).terms.federation.schedule, {}
    for delivery in history(folder).deliveries:
        if delivery.round is None:
            models[None] = final_copy(folder, delivery.client), schedule.final_cycle
        elif delivery.round > 1:
            path = (
                folder / "clients" / delivery.client / "received" / f"round-{delivery.round:04}.safetensors"
            )
            models[delivery.round] = path, schedule.cycle_of(delivery.round)
    leaks = trace(folder, *(path for path, _ in models.values())).leaks
    return min(
        leak.wmdacc if leak.cycle == cycle else 0
        for leak, (_, cycle) in zip(leaks, models.values(), strict=True)
    )


def main():
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", default=[*NETWORKS, *SCHEDULES])
    arguments = options.parse_args()
    for name in arguments.only:
        if name in SCHEDULES:
            folder = federation(arguments, name, 0, **SCHEDULES[name])
            samples = [each.samples for each in history(folder).joined.values()]
            print(
                f"{name}: {min(samples)} to {max(samples)} samples, lowest WMdacc {lowest_wmdacc(folder):.4f}"
            )
            continue
        runs = [
            federation(arguments, name, seed, engine=seed == 0, **NETWORKS[name])
            for seed in range(arguments.seeds)
        ]
        protected = [final_accuracy(folder) for folder in runs]
        plain = [accuracy(folder, plaintext_twin(folder)) for folder in runs]
        lost = [before - after for before, after in zip(plain, protected, strict=True)]
        last, parameters = read_metrics(runs[0] / "server")[-2], owner(runs[0]).terms.layout.values
        up, down = (size / len(last.cohort) / parameters for size in (last.bytes_up, last.bytes_down))
        print(
            f"{name}: protected {spread(protected)}, plaintext {spread(plain)}, lost {spread(lost)}, lowest "
            f"WMdacc {min(map(lowest_wmdacc, runs)):.4f}, bytes a parameter {up:.2f} up and {down:.2f} down"
        )


if __name__ == "__main__":
    main()
