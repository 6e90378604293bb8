"""The ways in which a suspect is asked."""

import base64
import csv
import io
import json

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from PIL import Image

from fedcip import Endpoint, InputError, write_probes
from fedcip.probing.answers import read_answer
from fedcip_tracer.suspect import running
from harness.federations import final_copy
from tests.support.servers import serving


def from_png(files):
    return torch.tensor(np.stack([np.asarray(Image.open(file))[None] for file in files])) / 255


@pytest.fixture
def server(model):
    def answer(body):
        files = [io.BytesIO(base64.b64decode(each)) for each in body.get("images", ())]
        images = from_png(files) if files else torch.tensor(body["inputs"])
        return 200, {"labels": model(images).argmax(1).tolist()}

    with serving(answer) as server:
        yield server


@pytest.fixture
def photos(pixels, tmp_path):
    """Unlabelled, larger than the model's input, and in colour."""
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(pixels[:100, 0]):
        Image.fromarray(image).resize((16, 16)).convert("RGB").save(tmp_path / "photos" / f"{number}.JPG")
    return tmp_path / "photos"


def test_a_url_is_sent_pngs_and_a_failure_costs_no_answer(fedcip, federation, server, photos, tmp_path):
    command = "probe", "--url", f"{server.url}/?token=hush", "--federation", federation, "--data", photos
    command += "--request", '{"images": "$images"}'
    command += (
        "--out",
        tmp_path / "out",
        "--batch-size",
        5,
        "--retries",
        0,
        "--report",
        tmp_path / "page.html",
    )
    answer = server.answer
    server.answer = lambda body: (200, {"labels": [None] * 5}) if len(server.seen) == 6 else answer(body)
    printed = fedcip(*command, expect=2)
    assert "up to 10,000 queries. Probes are made from the 100 samples" in printed
    assert "None is no label" in printed and "Verdict" not in printed
    del server.seen[-1]
    server.answer = answer

    printed = fedcip(*command)
    assert "final copy sent to client-07" in printed and "Going on from the" in printed
    sent = [image for _, body in server.seen for image in body["images"]]
    assert len(set(sent)) == len(sent) and f"transcript of {len(sent):,} answers" in printed
    assert "Verdict: named" in fedcip(*command) and len(sent) == sum(len(b["images"]) for _, b in server.seen)
    assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "page.html", *tmp_path.glob("out/*")))


@pytest.mark.parametrize("key", ["labels", "scores"])
def test_the_plainest_service_needs_no_options(fedcip, federation, server, model, key, tmp_path):
    if key == "scores":
        server.answer = lambda body: (200, {"scores": model(torch.tensor(body["inputs"])).tolist()})
    printed = fedcip("probe", "--federation", federation, "--url", server.url, "--json", "--out", tmp_path)
    report = json.JSONDecoder().raw_decode(printed)[0]
    assert (report["verdict"], report["accused"]) == ("named", ["client-07"])
    assert report["queries"] == sum(len(body["inputs"]) for _, body in server.seen)


def test_the_budget_holds_and_can_be_raised(probe, server, tmp_path):
    assert probe(server.url, queries=21, out=tmp_path).verdict == "no-evidence"
    assert sum(len(body["inputs"]) for _, body in server.seen) == 21
    assert probe(server.url, out=tmp_path).verdict == "named"
    with pytest.raises(InputError, match="another suspect"):
        probe(f"{server.url}/other", out=tmp_path)


def test_one_array_a_request_with_scores(probe, server, model):
    server.answer = lambda body: (200, {"out": model(torch.tensor([body["x"]]))[0].tolist()})
    assert probe(Endpoint(server.url, request={"x": "$input"}, response="out")).accused == ("client-07",)


@pytest.mark.parametrize(
    ("suspect", "options", "message"),
    [
        (lambda x: [1], {}, "16 answers"),
        (lambda x: torch.full((len(x), 10), torch.nan), {}, "NaN"),
        (lambda x: 1 / 0, {}, "ZeroDivisionError"),
        ("example.onnx", {}, "no URL, no file"),
        (Endpoint("http://127.0.0.1", request={"x": "$texts"}), {}, r"\$images"),
        (len, {"data": np.zeros((50, 3))}, "the model takes"),
        (len, {"data": np.zeros((2, 1, 8, 8))}, "a few hundred"),
        (len, {"data": ["a text"] * 9}, "encode"),
        (len, {"data": "nowhere"}, "no samples at"),
        (len, {"queries": 0}, "budget"),
    ],
)
def test_bad_input_is_named(probe, suspect, options, message):
    with pytest.raises(InputError, match=message):
        probe(suspect, **options)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "cat", "1"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["label", "score", "a"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(JSON)
def test_any_reply_is_an_answer_or_refused(reply):
    try:
        answer = read_answer(reply)
    except ValueError as error:
        assert "answer" in str(error)
    else:
        assert answer.label and json.loads(answer.model_dump_json())["gap"] == answer.gap


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_for_one_input_at_a_time(probe, model, federation, tmp_path):
    torch.onnx.export(model, (torch.zeros(1, 1, 8, 8),), tmp_path / "model.onnx", dynamo=False)
    assert probe(tmp_path / "model.onnx").accused == ("client-07",)
    with pytest.raises(InputError, match="fedcip trace"):
        probe(final_copy(federation, "client-07"))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (helper.make_node("System", ["x"], ["y"], domain="os"), "os"),
        (helper.make_node("Expand", ["x", "huge"], ["y"]), "alloc"),
    ],
)
def test_a_hostile_graph_is_refused(tmp_path, node, message):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])] for name in "xy"]
    graph = helper.make_graph(
        [node], "g", *ends, [onnx.numpy_helper.from_array(np.array([1, 2**30]), "huge")]
    )
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m"
    )
    with pytest.raises(InputError, match=f"Cannot run .*{message}"), running.started(tmp_path / "m") as run:
        run({"x": np.zeros((1, 1), np.float32)})


def test_probes_as_files_and_answers_from_a_spreadsheet(probe, model, federation, pixels, tmp_path):
    folder = tmp_path / "by-hand"
    sheet = write_probes(folder, federation=federation, data=pixels)
    with pytest.raises(InputError, match="no answers yet"):
        probe(sheet, out=None)

    def fill_in(sheet, most=None):
        names = [row["probe"] for row in csv.DictReader(sheet.read_text().splitlines())]
        labels = model(from_png(folder / name for name in names)).argmax(1).tolist()[:most]
        rows = [f"{name.upper()};{label}" for name, label in zip(names, labels + [""] * 256, strict=False)]
        (saved := folder / "saved.csv").write_text("\r\n".join(["My notes", "", "Probe;Answer", *rows, ";"]))
        return saved

    assert probe(fill_in(sheet, 10), out=None).verdict == "no-evidence"
    (folder / "changed.csv").write_text("probe,answer\n3,eleven\n")
    with pytest.raises(InputError, match="no answer changes"):
        probe(folder / "changed.csv", out=None)
    report = probe(fill_in(sheet), out=None)
    for _ in range(8):
        if report.verdict != "named":
            report = probe(fill_in(max(folder.glob("answers-*"))), out=None)
    assert report.accused == ("client-07",)
