"""Tables as people have them: read rightly, or refused with the cause."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, load_wine

import fedcip
from fedcip.testing import run
from fedcip_client.data.datasets import load_dataset
from fedcip_client.data.preparing import record_of
from fedcip_client.data.reading import Reading
from fedcip_client.data.splits import held_out
from fedcip_common.config.models import LocalSettings
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import open_owner_kit
from fedcip_common.kit.preparation import read_preparation

SHORT = {"clients": 3, "rounds": 6, "batch_size": 8, "device": "cpu"}


def load(tmp_path, content, name="table.csv", **reading):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(str(tmp_path / name), None, Reading(**reading))


def rows(header, line, count=30):
    return "\n".join([header, *(line(number) for number in range(count))])


CLEAN = "age,dose,ward,label\n61,0.5,Süd,yes\n47,1250.25,Nord,no\n"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (
            "\ufeffWard 3, by "
            "label\r\n\r\nAge;Dose;Ward;LABEL\r\n61;0,5;SÜD;yes\r\n;;;\r\n47;1.250,25;nord;no\r\n",
            {},
        ),
        ("target\t age \tdose\tward\t\nyes\t61\t5e-1\tSüd\t\nno\t47\t1 250.25\tNord\t\n", {}),
        (',"age","dose","ward","label"\n0,"61","0.5",Süd,"yes"\n1,"47","1,250.25",Nord,"no"', {}),
        (
            "Unnamed: 0,age,dose,ward,label\n0,61,.5,Süd,yes,\nUnnamed: "
            "0,age,dose,ward,label\n1,47,1250.25,Nord,no,",
            {},
        ),
        (
            CLEAN.replace("label", "Outcome").encode("latin-1"),
            {"encoding": "latin-1", "label_column": "outcome"},
        ),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.partition("\n")[2], {"label_column": 4}),
        (gzip.compress(CLEAN.encode()), {"name": "table.csv.gz"}),
        (
            pd.DataFrame(
                {
                    "Age": [61, 47],
                    "dose": [0.5, 1250.25],
                    "ward": pd.Categorical(["Süd", "Nord"]),
                    "label": ["yes", "no"],
                },
                ["a", "b"],
            ).to_parquet(),
            {"name": "table.parquet"},
        ),
        ("id,age,dose,ward,label\n7,61,0.5,Süd,yes\n8,47,1250.25,Nord,no\n", {"ignore_columns": ("ID",)}),
    ],
    ids=range(11),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, options):
    dataset = load(tmp_path, content, scale=False, **options)
    assert dataset.train.x.tolist() == [[61, 0.5, 0, 1], [47, 1250.25, 1, 0]]
    assert (dataset.labels, dataset.train.y.tolist()) == (("no", "yes"), [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("age;label\n1,250;a\n", "row 2: age is '1,250'.*task.decimal"),
        ("price;km;label\n950;3;0\n1.250;3;1\n12.500;3;1", "row 3: price is '1.250'.*task.decimal"),
        ("price,label\n950,0\n1.250,1", "row 3: price is '1.250'"),
        ("age;label\n1.25;a\n0,5;b", "row 3: age is '0,5'"),
        ("dose,label\n3,a\n4,b\n<5,b", "row 4: dose is '<5'"),
        ("dose,label\n$3,a\n$4,b", "no unit"),
        ("dose,label\n3,a\ninf,b", "row 3: dose is 'inf'"),
        ("age,label\n3,\n", "row 2: this row has no label"),
        ("age,label\n3,0\n4,NA\n", "row 3: this row has no label.*'NA' in task.labels"),
        ("age,label\n3,5,a\n", "row 2: there are 3 fields"),
        ("age,label\n3,a\n3,5,6,7,a\n", "row 3: there are 5 fields"),
        ("age,label\n3,5,6,7,a\n3,a\n", "row 2: there are 5 fields"),
        ('age,job,label\n3,"cook,a\n4,"clerk",b\n5,cook,b', "row 2: a quote is not closed"),
        ("age,dose,label\n3,1,a\n3,b\n", "row 3: there are 2 fields"),
        ("age,age,label\n3,5,a\n", "its own name"),
        ("age,class,survived\n3,1,0\n", "task.label-column to one of 'age', 'class', 'survived'"),
        ("3,1,0\n4,1,1\n", "no header"),
        ("age,label\n", "no rows"),
        ("", "no table"),
        ("a,label\ntrès,1".encode("latin-1"), "task.encoding"),
        (rows("id,a,label", lambda n: f"{842302 + n},1.5,{n % 2}"), "'id'.*task.ignore-columns"),
        (rows("no.,a,label", lambda n: f"{n + 1},1.5,{n % 2}"), "'no.'.*task.number-columns"),
        (
            rows("name,a,label", lambda n: f"Name{chr(200 + n)}{n},1.5,{n % 2}"),
            "'name'.*task.category-columns",
        ),
        (rows("a,target", lambda n: f"{n % 3},{n * 1.37}"), "task.objective"),
        (rows("a,target", lambda n: f"{n % 3},{n * 7}"), "task.objective"),
    ],
)
def test_a_table_in_doubt_is_refused_with_the_place_and_the_remedy(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("labels", "given", "expected"),
    [
        ("123", (), ("1", "2", "3")),
        (["10", "9", "-1"], (), ("-1", "9", "10")),
        (["1.0", "0.0", "1"], (), ("0", "1")),
        (["Cat", "dog", "cat."], (), ("Cat", "dog")),
        (["Cat", "DOG", "NA"], ("Dog", "Cat", "NA"), ("Dog", "Cat", "NA")),
    ],
)
def test_the_classes_are_those_in_the_file(tmp_path, labels, given, expected):
    dataset = load(tmp_path, rows("body,label", lambda n: f"{n % 3},{labels[n % 3]}"), labels=given)
    assert dataset.in_order(given or dataset.labels).labels == expected


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 10), st.integers(20, 40), st.integers(0, 99))
def test_a_tenth_of_each_class_is_held_out_whatever_the_order(classes, each, seed):
    y = np.arange(classes * each) % classes
    assert set(np.bincount(y[held_out(y, seed)], minlength=classes)) <= {
        each // 10 - 1,
        each // 10,
        each // 10 + 1,
    } - {0}


def mixed(count=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Patient ID": range(count),
            "Income": rng.normal(50_000, 9000, count).round(),
            "job": rng.choice(["=cook", "clerk", "xylophonist"], count),
            "smokes": rng.random(count) < 0.5,
        }
    )
    frame["Outcome"] = np.where((frame.Income > 50_000) & (frame.job != "clerk"), "Ill", "Well")
    frame.loc[::25, ["Income", "job"]] = None
    return frame


def test_mixed_columns_are_prepared_alike_everywhere_and_the_server_learns_none_of_it(tmp_path, fedcip):
    for seed, name in enumerate("abc"):
        frame = mixed(seed=seed).query("job != 'xylophonist'") if name == "a" else mixed(seed=seed)
        frame[frame.columns[:: -1 if seed else 1]].to_csv(
            tmp_path / f"{name}.csv", index=False, sep=",;\t"[seed]
        )
    (tmp_path / "settings.toml").write_text(
        '[task]\ndataset = "{client}.csv"\nlabel-column = "Outcome"\nignore-columns = ["Patient ID"]\n'
        '[federation]\nclients = ["a", "b", "c"]\nrounds = 6\n[training]\nbatch-size = 8'
    )
    said = fedcip("check", tmp_path / "settings.toml")
    for part in (
        "Ill (",
        "Numbers: income and smokes",
        "With gaps: income",
        "job (4)",
        "left out: patient id",
        "270",
    ):
        assert part in said
    fedcip("init", tmp_path / "settings.toml", "--out", folder := tmp_path / "run")
    run(folder)
    with safetensors.safe_open(folder / "clients" / "a" / "model.safetensors", "pt") as file:
        income = json.loads(file.metadata()["preparation"])["columns"][0]
    for path in (each for each in (folder / "server").rglob("*") if each.is_file()):
        assert (
            b"xylophonist" not in path.read_bytes()
            and str(income["centre"]).encode() not in path.read_bytes()
        )

    new = mixed(seed=9).assign(note="=1+1")
    new.loc[3, "job"] = "astronaut"
    new.to_csv(tmp_path / "new.csv", index=False)
    fedcip("predict", folder / "clients" / "a", tmp_path / "new.csv", "--out", out := tmp_path / "out.csv")
    found = list(csv.DictReader(out.open()))
    assert np.mean([each["prediction"] == each["outcome"] for each in found]) > 0.9
    assert (found[5]["row"], found[5]["patient id"], found[5]["note"]) == ("7", "5", " =1+1")
    assert "already exists" in fedcip(
        "predict", folder / "clients" / "a", tmp_path / "new.csv", "--out", out, expect=2
    )


def test_a_prepared_row_turns_back_into_its_record(tmp_path):
    frame = mixed().drop(columns="Patient ID")
    dataset = load(tmp_path, frame.to_csv(index=False), label_column="outcome", seed=None)
    records = [record_of(row, dataset.preparation) for row in dataset.train.x[:2]]
    assert records[0] == {"income": None, "job": None, "smokes": frame.smokes[0]}
    assert records[1] == {"income": frame.Income[1], "job": frame.job[1], "smokes": frame.smokes[1]}


def test_unscaled_wine_trains_and_a_successor_prepares_it_alike(tmp_path):
    (frame := load_wine(as_frame=True).frame).to_csv(tmp_path / "wine.csv")
    run(first := fedcip.init(tmp_path / "first", dataset=tmp_path / "wine.csv", **SHORT))
    assert (
        fedcip.predict(first.kit("client-01"), frame).prediction.astype(int) == frame.target
    ).mean() > 0.95
    frame[::2].to_csv(tmp_path / "half.csv")
    second = fedcip.init(tmp_path / "second", dataset=tmp_path / "half.csv", after=first, **SHORT)
    assert len({(each.kit("client-00") / "preparation.json").read_text() for each in (first, second)}) == 1


def test_a_regression_reports_and_predicts_in_the_labels_own_units(tmp_path):
    (frame := load_diabetes(as_frame=True, scaled=False).frame).to_csv(tmp_path / "diabetes.csv", index=False)
    options = SHORT | {
        "objective": "regression",
        "partition": "dirichlet",
        "concentration": 5,
        "batch_size": 32,
    }
    run(federation := fedcip.init(tmp_path / "run", dataset=tmp_path / "diabetes.csv", **options))
    assert 40 < federation.metrics[-1].evaluation["rmse"] < 65
    errors = (
        fedcip.predict(federation.kit("client-00"), frame.drop(columns="target")).prediction - frame.target
    )
    assert np.sqrt((errors**2).mean()) < 58
    assert fedcip.trace(federation.final_copy("client-02"), federation=federation).accused == ("client-02",)


def test_the_first_kits_take_their_columns_unscaled_and_hold_out_every_tenth(tmp_path):
    terms = open_owner_kit(Path(__file__).parents[1] / "frozen" / "federation-1").terms.model_copy(
        update={"columns": ("b", "a"), "labels": ("0", "1", "2")}
    )
    (tmp_path / "old.csv").write_text(rows("a,b,class", lambda n: f"{1000 * n},7,{1 + n % 2}"))
    reading = Reading.of(terms, read_preparation(tmp_path, terms), LocalSettings())
    test = load_dataset(str(tmp_path / "old.csv"), None, reading).in_order(terms.labels).test
    assert (test.x.tolist(), test.y.tolist()) == ([[7, 9000], [7, 19000], [7, 29000]], [2, 2, 2])
