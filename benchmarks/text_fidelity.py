"""What the text watermark costs a classifier, and how well it verifies and survives.

    python benchmarks/text_fidelity.py TRAIN [--test TEST] [--sweep] [--base NAME --documents N]

Without --test, one fixed fifth of the distinct documents is held out. Each run prints a line of JSON, and a
table of means follows. Precision, recall and F1 are those of the last class.
"""

import argparse
import copy
import json
import random
import time
from collections import defaultdict
from statistics import mean

import torch
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from fedcip import text
from fedcip_textwm.classifiers import ngram
from fedcip_textwm.classifiers.training import seeded


def split(arguments, seed):
    rows = list(zip(*text.read(arguments.train), strict=True))
    if arguments.test:
        held_out = list(zip(*text.read(arguments.test), strict=True))
    else:
        rows = sorted(set(rows))
        random.Random(0).shuffle(rows)
        rows, held_out = rows[len(rows) // 5 :], rows[: len(rows) // 5]
    if arguments.documents:
        rows = random.Random(seed).sample(rows, arguments.documents)
        held_out = random.Random(seed).sample(held_out, arguments.test_documents)
    return [text.Documents(*map(list, zip(*each, strict=True))) for each in (rows, held_out)]


def pruned(model, share):
    """Zero the smallest weights of the whole model."""
    model = copy.deepcopy(model)
    weights = [value for value in model.model.parameters() if value.ndim > 1]
    sizes = torch.cat([value.detach().abs().flatten() for value in weights])
    limit = sizes.kthvalue(int(share * len(sizes))).values
    for value in weights:
        value.data[value.abs() <= limit] = 0
    return model


def tuned(model, documents, seed):
    """Train on clean documents as hard as the model was trained in the first place."""
    model = copy.deepcopy(model)
    with seeded(seed):
        model.fit(*documents, ngram.recipe(len(documents[0])))
    return model


def timed(work):
    cpu, wall = time.process_time(), time.perf_counter()
    return work(), {"cpu_s": time.process_time() - cpu, "wall_s": time.perf_counter() - wall}


def scorer(test):
    """A function from a model to its quality. The fast model's test set is encoded only once."""
    ids = ngram.encode(test.texts)

    def score(model, rows=slice(None)):
        if isinstance(model, ngram.FastClassifier):
            answers = [model.classes[best] for best in model.model(ids[rows]).argmax(1).tolist()]
        else:
            answers = model(test.texts[rows])
        truth = test.labels[rows]
        figures = precision_recall_fscore_support(truth, answers, labels=model.classes[-1:], average="macro")
        names = "accuracy", "precision", "recall", "f1"
        return dict(
            zip(names, (100 * x for x in (accuracy_score(truth, answers), *figures)[:4]), strict=True)
        )

    return score


def evidence(marked, model):
    finding = text.verify(marked.triggers, model)
    return {
        "triggers": 100 * finding.triggers.rate,
        "controls": 100 * finding.controls.rate,
        "p_value": finding.p_value,
    }


def runs(arguments, seed):
    documents, test = split(arguments, seed)
    score = scorer(test)
    options = {"base": arguments.base, "epochs": arguments.epochs, "max_tokens": arguments.max_tokens}

    def train(texts, labels):
        return timed(lambda: text.train(texts, labels, seed=seed, **options))

    settings = [("asc", 80)] if arguments.base else [("asc", 80), ("des", 80)]
    settings += [("asc", words) for words in (5, 50, 130)] if arguments.sweep else []
    plain, plain_cost = train(*documents)
    for order, words in settings:
        key = f"benchmark key number {seed}".encode()
        marked, making = timed(
            lambda order=order, words=words, key=key: text.make(
                *documents, per_class=arguments.per_class, order=order, words=words, key=key
            )
        )
        model, cost = train(marked.texts, marked.labels)
        yield (
            f"{order} K={words}",
            score(model) | evidence(marked, model) | cost | {"make_s": making["cpu_s"]},
        )
        if words == 80:
            yield f"unmarked, {order} triggers", score(plain) | evidence(marked, plain) | plain_cost
        if (order, words) != ("asc", 80) or arguments.base:
            continue
        for share in (0.8, 0.95):
            attacked = pruned(model, share)
            yield f"{share:.0%} pruned", score(attacked) | evidence(marked, attacked)
        half = len(test.texts) // 2
        attacked = tuned(model, (test.texts[:half], test.labels[:half]), seed)
        yield (
            "fine-tuned on half the test set",
            score(attacked, slice(half, None)) | evidence(marked, attacked),
        )
        attacked = tuned(model, documents, seed)
        yield "fine-tuned on the clean originals", score(attacked) | evidence(marked, attacked)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("--test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--sweep", action="store_true", help="also try other values of K")
    parser.add_argument("--base", help="a Hugging Face model, in place of the fast one")
    for name in ("per-class", "epochs", "max-tokens", "documents"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--test-documents", type=int, default=1000, help="with --documents")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    results = defaultdict(list)
    for seed in arguments.seeds:
        for name, figures in runs(arguments, seed):
            print(json.dumps({"seed": seed, "run": name, **figures}), flush=True)
            results[name].append(figures)
    for name, rows in results.items():
        means = (f"{key} {mean(row[key] for row in rows):.2f}" for key in rows[0] if key != "p_value")
        worst = [row["p_value"] for row in rows]
        print(f"{name:34}", *means, f"p {min(worst):.0e} to {max(worst):.0e}", sep=" | ")
    print(f"CPU seconds in all: {time.process_time():.0f}")


if __name__ == "__main__":
    main()
