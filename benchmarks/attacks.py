"""Every attack of `fedcip attack`, over seeds, as a table: python -m benchmarks.attacks"""

from collections import defaultdict

import numpy as np

from benchmarks.federations import NETWORKS, federation, parser
from fedcip.attacks.run import stage_attacks


def main():
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", default=list(NETWORKS))
    options.add_argument("--attacks", nargs="+", default=[])
    arguments = options.parse_args()
    for name in arguments.only:
        outcomes = defaultdict(list)
        for seed in range(arguments.seeds):
            folder = federation(arguments, name, seed, **NETWORKS[name])
            for outcome in stage_attacks(
                folder, leaker=f"client-{seed:02}", only=arguments.attacks, seed=seed
            ):
                outcomes[outcome.attack].append(outcome)
        print(f"\n| {name} | Accuracy | WMdacc | Lowest leaker | Highest innocent | Named rightly |")
        print("|---" * 6 + "|")
        for attack, runs in outcomes.items():
            right = sum(set(each.accused) == set(each.leakers) for each in runs)
            wrong = sum(len(set(each.accused) - set(each.leakers)) for each in runs)
            wmdacc = (
                "-"
                if any(each.wmdacc is None for each in runs)
                else f"{min(each.wmdacc for each in runs):.2f}"
            )
            print(
                f"| `{attack}` | {100 * np.mean([each.accuracy for each in runs]):.1f} | {wmdacc} "
                f"| {min(each.leaker_score for each in runs):.0f} "
                f"| {max(each.innocent_score for each in runs):.1f} "
                f"| {right} of {len(runs)}{f', and {wrong} INNOCENTS' if wrong else ''} |"
            )


if __name__ == "__main__":
    main()
