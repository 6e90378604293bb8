import json
import shutil

import numpy as np
import pytest

from fedcip import probe, text
from fedcip_client.data.datasets import load_dataset
from fedcip_client.member import Member
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.protocol import wire
from fedcip_common.protocol.parcels import Parcels
from fedcip_textwm.documents import write_csv
from harness import federations
from tests.text.corpus import corpus

SETTINGS = {
    "federation": {"clients": 4, "fraction": 1, "rounds": 3, "cycle-rounds": 3, "join-timeout": 0.05},
    "training": {"epochs": 3, "learning-rate": 0.1, "device": "cpu"},
}


def turn_on(kit, settings=""):
    with (kit / "client.toml").open("a") as file:
        file.write(f"\n[triggers]\n{settings}\n")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished federation in which client-01 marks, and every header that a client sent."""
    folder = tmp_path_factory.mktemp("text-federation")
    write_csv(folder / "data.csv", *corpus({"bad": 800, "good": 800}))
    federations.make(folder / "run", SETTINGS, task={"model": "ngram", "dataset": str(folder / "data.csv")})
    turn_on(folder / "run/clients/client-01")
    sent = []

    def listen(name, request, respond):
        reply = respond(request)
        sent.append(wire.header_of(reply.content))
        return reply

    federations.run(folder / "run", listen)
    return folder / "run", sent


@pytest.fixture
def kit(run, tmp_path):
    shutil.copy(run[0] / "paths.json", tmp_path)
    return shutil.copytree(run[0] / "clients/client-01", tmp_path / "clients" / "kit")


def member(kit, joining):
    return Member(open_kit(ClientSecrets, kit), Parcels.of(kit), joining)


def test_a_clients_triggers_verify_in_another_clients_final_copy(command, run):
    folder, _ = run
    copy = federations.final_copy(folder, "client-03")
    options = "--model", copy, "--ledger", folder / "server", "--json"
    status, out, _ = command("verify", folder / "clients/client-01/triggers.json", *options)
    assert (status, json.loads(out)["ledger"]) == (0, {"client": "client-01", "rounds": 0})
    texts, labels = corpus({"bad": 100, "good": 100}, seed=1)
    assert np.mean(np.array(text.load_model(copy)(texts)) == labels) >= 0.9


def test_a_text_model_carries_cycle_marks_and_fingerprints(run):
    report = federations.trace(run[0], federations.final_copy(run[0], "client-03"))
    assert (report.verdict, list(report.accused)) == ("named", ["client-03"])
    assert report.leaks[0].wmdacc >= 0.99


def test_only_the_commitment_leaves_the_client(run):
    folder, sent = run
    triggers = text.Triggers.load(folder / "clients/client-01/triggers.json")
    elsewhere = [path for path in folder.rglob("*") if path.is_file() and "client-01" not in path.parts]
    seen = b"".join([*sent, *(path.read_bytes() for path in elsewhere)])
    assert triggers.commitment.encode() in seen
    for secret in (triggers.key.encode(), bytes.fromhex(triggers.key), triggers.trained[0].text.encode()):
        assert secret not in seen
    committed = {name: each.triggers for name, each in federations.history(folder).joined.items()}
    assert committed.pop("client-01").hex() == triggers.commitment
    assert set(committed.values()) == {None}


def test_triggers_that_the_ledger_lacks_are_refused(command, run, kit, marked):
    marked.triggers.save(kit / "other.json")
    options = "--model", kit / "model.safetensors", "--ledger", run[0] / "server"
    status, _, error = command("verify", kit / "other.json", *options)
    assert (status, "does not record" in error) == (2, True)


def test_a_client_that_joins_again_gives_the_same_commitment(kit):
    before = text.Triggers.load(kit / "triggers.json").commitment
    assert member(kit, joining=True).join().triggers.hex() == before


def test_no_client_trains_on_triggers_before_it_commits_to_them(kit):
    (kit / "triggers.json").unlink()
    with pytest.raises(InputError, match="restart this client"):
        member(kit, joining=False)


def test_changed_settings_never_replace_committed_triggers(kit):
    before = (kit / "triggers.json").read_bytes()
    with (kit / "client.toml").open("a") as file:
        file.write("per-class = 20\n")
    with pytest.raises(InputError, match="have changed since"):
        member(kit, joining=True)
    assert (kit / "triggers.json").read_bytes() == before


def test_a_clients_own_file_with_too_few_documents_says_how_many_are_needed(kit):
    write_csv(kit / "own.csv", *corpus({"bad": 20, "good": 20}))
    (kit / "client.toml").write_text('dataset = "own.csv"\n[triggers]\n')
    with pytest.raises(InputError, match="takes 96 usable documents"):
        member(kit, joining=True)


def test_triggers_need_text(tmp_path):
    kit = federations.make(tmp_path) / "clients/client-00"
    turn_on(kit)
    with pytest.raises(InputError, match="not text"):
        member(kit, joining=True)


def test_the_text_model_has_training_defaults_of_its_own():
    assert federations.config({}, task={"model": "ngram"}).training.optimizer == "adam"
    given = federations.config({}, task={"model": "ngram"}, training={"batch-size": 7}).training
    assert (given.optimizer, given.batch_size) == ("adam", 7)
    assert federations.config({}).training.optimizer == "sgd"


def test_a_text_data_set_is_a_file_or_class_folders_with_or_without_a_test_part(tmp_path):
    texts, labels = corpus({"bad": 10, "good": 10})
    write_csv(tmp_path / "files/train.csv", texts, labels)
    write_csv(tmp_path / "files/test.csv", texts[:3], labels[:3])
    for index, (document, label) in enumerate(zip(texts, labels, strict=True)):
        (tmp_path / "folders/train" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "folders/train" / label / f"{index:02}.txt").write_text(document)
    sizes = {"files": (20, 3), "files/train.csv": (18, 2), "folders": (18, 2), "folders/train": (18, 2)}
    for name, expected in sizes.items():
        dataset = load_dataset(str(tmp_path / name), None)
        assert (len(dataset.train), len(dataset.test), dataset.labels) == (*expected, ("bad", "good"))


def test_a_client_with_one_class_takes_the_federations_numbers(tmp_path):
    write_csv(tmp_path / "data.csv", *corpus({"good": 5}))
    dataset = load_dataset(str(tmp_path / "data.csv"), None).in_order(("bad", "good"))
    assert (dataset.train.y.tolist(), len(dataset.train.texts)) == ([1] * 5, 5)


def test_a_served_copy_is_named_from_passages_of_the_samples(run, tmp_path):
    samples, asked = corpus({"bad": 100, "good": 100}, seed=5)[0], []
    classifier = text.load_model(federations.final_copy(run[0], "client-03"))

    def suspect(texts):
        asked.extend(texts)
        return [label.upper() for label in classifier(texts)]

    assert probe(suspect, federation=run[0], data=samples, out=tmp_path).accused == ("client-03",)
    whole = "\n".join(" ".join(each.split()) for each in samples)
    assert all(" ".join(each.split()) in whole for each in asked)


def test_answers_to_triggers_join_an_audit(command, run, saved, tmp_path):
    folder, _ = run
    copy, triggers = federations.final_copy(folder, "client-03"), folder / "clients/client-01/triggers.json"
    assert command("verify", triggers, "--model", copy, "--out", tmp_path / "found")[0] == 0
    report = federations.trace(folder, tmp_path / "found")
    assert (report.verdict, len(report.candidates), report.leaks[0].kind) == ("narrowed", 4, "triggers")
    assert "client-01 committed" in report.leaks[0].notes[0] and "do not show who" in report.summary
    assert federations.trace(folder, tmp_path / "found", copy).accused == ("client-03",)

    text.verify(text.Triggers.load(triggers), lambda texts: ["good"] * len(texts), out=tmp_path / "none")
    assert federations.trace(folder, tmp_path / "none").verdict == "no-evidence"
    command("verify", saved / "triggers.json", "--model", copy, "--out", tmp_path / "foreign")
    with pytest.raises(InputError, match="none that the ledger records"):
        federations.trace(folder, tmp_path / "foreign")
