import json
import threading
from types import SimpleNamespace

import pytest

from fedcip import text
from fedcip_common import endpoint
from tests.support.servers import serving
from tests.text.corpus import knowing


@pytest.fixture
def server(marked):
    with serving(lambda body: (200, {"labels": server.classify(body["texts"])})) as server:
        server.classify = knowing(marked.triggers)
        yield server


@pytest.fixture
def verify(command, saved, server):
    return lambda *options: command("verify", saved / "triggers.json", "--url", server.url, *options)


def test_texts_go_in_batches_with_the_headers(verify, server, tmp_path, monkeypatch):
    (tmp_path / "headers").write_text("Authorization: Bearer a:b\n\n")
    (tmp_path / "netrc").write_text("default login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert verify("--batch-size", 50, "--header", "X-Team: one", "--header", f"@{tmp_path}/headers")[0] == 0
    assert [len(body["texts"]) for _, body in server.seen] == [50, 50, 20]
    assert {(each["x-team"], each["authorization"]) for each, _ in server.seen} == {("one", "Bearer a:b")}


def test_a_service_on_this_host_is_asked_without_the_proxy(verify, monkeypatch):
    with serving(lambda body: (502, {})) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "hospital.test")
        assert verify()[0] == 0 and not proxy.seen


def test_other_shapes_and_label_names(verify, server):
    names = {"bad": "LABEL_0", "good": "LABEL_1"}
    server.answer = lambda body: (200, [[{"label": names[each]}] for each in server.classify(body["inputs"])])
    shapes = "--request", '{"inputs": "$texts"}', "--response", "*.0.label"
    assert verify(*shapes, "--label", "LABEL_0=bad", "--label", "LABEL_1=good")[0] == 0


def test_one_text_a_request(verify, server):
    server.answer = lambda body: (200, {"result": server.classify([body["query"]["text"]])[0]})
    assert verify("--request", '{"query": {"text": "$text"}}', "--response", "result")[0] == 0
    assert len(server.seen) == 120


def test_requests_wait_for_the_rate(verify, monkeypatch):
    waits = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(monotonic=lambda: 100, sleep=waits.append))
    assert verify("--rate", 0.5)[0] == 0
    assert waits == [0, 2, 2, 2]


def test_a_text_cannot_change_the_request(server):
    server.answer = lambda body: (200, {"labels": [0, 1]})
    texts = ['"], "admin": true, "x": ["', "$texts"]
    assert text.RemoteClassifier(server.url)(texts) == [0, 1]
    assert server.seen[0][1] == {"texts": texts}


@pytest.mark.parametrize("failure", [(503, b"busy"), (429, b"slow down"), None])
def test_a_failed_request_is_sent_again(verify, server, failure):
    answer = server.answer
    server.answer = lambda body: failure if len(server.seen) == 2 else answer(body)
    status, out, _ = verify("--json")
    assert (status, json.loads(out)["trigger_rate"], len(server.seen)) == (0, 1, 5)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ((500, b"broken"), "HTTP 500"),
        ((401, b"who?"), "HTTP 401"),
        ((307, b""), "redirects"),
        ((200, b"<html>"), "not JSON"),
        ((200, b" " * 5000), "the reply is over"),
        ((200, {"error": "quota"}), "no 'labels'"),
        ((200, {"labels": ["good"]}), "1 answers for 32 inputs"),
        ((200, {"labels": [None] * 32}), "None is not a label"),
        (None, "closed connection"),
    ],
)
def test_a_failed_query_is_an_error_and_never_a_miss(verify, server, monkeypatch, failure, cause):
    monkeypatch.setattr(endpoint, "MAX_REPLY_BYTES", 4096)
    answer = server.answer
    server.answer = lambda body: failure if len(server.seen) > 1 else answer(body)
    status, out, error = verify("--retries", 0)
    assert (status, out, len(server.seen)) == (2, "", 2)
    assert "after 32 of 120 texts" in error
    assert cause in error


def test_silence_is_an_error_that_does_not_quote_the_urls_token(server):
    released = threading.Event()
    server.answer = lambda body: released.wait() and None
    try:
        with pytest.raises(text.TextInputError, match="timed out") as caught:
            text.RemoteClassifier(f"{server.url}/?token=hush", timeout=0.05, retries=0)(["a text"])
    finally:
        released.set()
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--header", "no colon"), "NAME:VALUE"),
        (("--header", "A: b\r\nC: d"), "line break"),
        (("--request", "{texts}"), "not JSON"),
        (("--request", "{}"), "$texts"),
        (("--batch-size", 0), "above 0"),
        (("--rate", 0), "above 0"),
        (("--queries", 119), "takes 120 queries"),
        (("--url", "predict"), "not valid"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(verify, server, options, message):
    status, _, error = verify(*options)
    assert (status, server.seen) == (2, [])
    assert message in error
