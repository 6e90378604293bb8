"""Raw CSV files under FedCIP, beside the same network trained centrally behind a scikit-learn pipeline.

python -m benchmarks.tables wine diabetes mixed
python -m benchmarks.tables --cells 10000000 100000000
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets, metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedcip
from benchmarks.federations import parser, spread
from fedcip import testing
from fedcip_client.data.datasets import load_dataset
from fedcip_client.models import mlp


def mixed(rows=30_000):
    """Made up: amounts, categories, booleans, gaps, an id, and 2% positives."""
    rng = np.random.default_rng(0)
    age, amount = rng.integers(18, 90, rows), rng.lognormal(8, 1, rows).round(2)
    job, abroad = rng.choice(["cook", "clerk", "nurse", "pilot", "none"], rows), rng.random(rows) < 0.2
    risk = (
        (np.log(amount) - 8) * (1 + abroad) / 2
        + ((age - 50) / 30) ** 2
        + (job == "pilot")
        + rng.logistic(0, 0.6, rows)
    )
    frame = pd.DataFrame({"id": range(rows), "age": age, "amount": amount, "job": job, "abroad": abroad})
    for name in ("age", "amount", "job"):
        frame[name] = frame[name].mask(rng.random(rows) < 0.1)
    return frame.assign(target=np.where(risk > np.quantile(risk, 0.98), "yes", "no"))


TASKS = {
    "wine": (lambda: datasets.load_wine(as_frame=True).frame, {"learning_rate": 0.05, "batch_size": 16}),
    "diabetes": (
        lambda: datasets.load_diabetes(as_frame=True, scaled=False).frame,
        {"objective": "regression"},
    ),
    "mixed": (mixed, {"ignore_columns": ["id"], "learning_rate": 0.05}),
}
"""With all the settings but the data set."""


def score(task, truth, outputs):
    """Percent of accuracy or of AUC, or the RMSE."""
    if task == "diabetes":
        return metrics.root_mean_squared_error(truth, outputs[:, 0])
    is_auc = task == "mixed"
    return 100 * (
        metrics.roc_auc_score(truth, outputs[:, 1])
        if is_auc
        else metrics.accuracy_score(truth, outputs.argmax(1))
    )


def central(task, train, test, most_epochs):
    """With the default optimiser. It stops at the epoch that is best on a tenth of the rows."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    pipeline = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(sparse_output=False), make_column_selector(dtype_exclude="number")),
    )
    features = [each.drop(columns=["target", "id"], errors="ignore") for each in (train, test)]
    x, x_test = (
        torch.tensor(pipeline.fit_transform(features[0])).float(),
        torch.tensor(pipeline.transform(features[1])).float(),
    )
    if is_regression := task == "diabetes":
        centre, scale = train.target.mean(), train.target.std()
        y, loss = (
            torch.tensor(((train.target - centre) / scale).to_numpy()).float()[:, None],
            torch.nn.MSELoss(),
        )
    else:
        y, loss = torch.tensor(np.unique(train.target, return_inverse=True)[1]), torch.nn.CrossEntropyLoss()
    model, held, best = (
        mlp(x.shape[1:], 1 if is_regression else int(y.max()) + 1),
        len(x) // 10,
        (np.inf, None),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for _ in range(most_epochs):
        for batch in (held + torch.randperm(len(x) - held)).split(64):
            optimizer.zero_grad()
            loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            best = min(
                best, (float(loss(model(x[:held]), y[:held])), model(x_test)), key=lambda each: each[0]
            )
    return (best[1] * scale + centre if is_regression else best[1].softmax(1)).numpy()


def fidelity(task, seeds, rounds):
    frame, results = TASKS[task][0](), []
    for seed in range(seeds):
        train, test = train_test_split(
            frame, test_size=0.3, random_state=seed, stratify=None if task == "diabetes" else frame.target
        )
        with tempfile.TemporaryDirectory() as folder:
            train.to_csv(path := Path(folder, "train.csv"), index=False)
            testing.run(
                run := fedcip.init(
                    Path(folder, "run"),
                    dataset=path,
                    **TASKS[task][1] | ({"rounds": rounds} if rounds else {}),
                )
            )
            found = fedcip.predict(run.kit("client-00"), test)
        ours = found[["prediction"]] if task == "diabetes" else found.filter(like="probability of")
        results.append(
            [
                score(task, test.target, each)
                for each in (ours.to_numpy(), central(task, train, test, 2 * (rounds or 30)))
            ]
        )
    ours, theirs = np.array(results).T
    print(f"| `{task}` | {spread(ours, 1)} | {spread(theirs, 1)} | {spread(ours - theirs, 1)} |", flush=True)


def _read(path):
    start = time.perf_counter()
    load_dataset(str(path), None)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def reading(cells):
    """Fifty columns of numbers, in a process of its own."""
    rng, rows = np.random.default_rng(0), min(cells // 50, 20_000)
    part = (
        pd.DataFrame((100 * rng.normal(size=(rows, 49))).round(4))
        .add_prefix("c")
        .assign(label=rng.integers(2, size=rows))
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        header, _, body = part.to_csv(index=False).partition("\n")
        with (path := Path(folder, "table.csv")).open("w") as file:
            file.writelines([header, "\n", *[body] * (cells // 50 // rows)])
        pool.submit(int).result()
        print("{:,} cells: {:.1f} s, {:.0f} MiB".format(cells, *pool.submit(_read, path).result()))


def main():
    options = parser(__doc__)
    options.add_argument("tasks", nargs="*", choices=TASKS)
    options.add_argument("--cells", nargs="*", type=int, default=[])
    arguments = options.parse_args()
    print(f"| Table | FedCIP | Central | Difference |\n{'|---' * 4}|")
    for task in arguments.tasks:
        fidelity(task, arguments.seeds, arguments.most_rounds)
    for cells in arguments.cells:
        reading(cells)


if __name__ == "__main__":
    main()
