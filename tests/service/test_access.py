import re

import pytest

from fedcip_tracer.service import auth
from harness.federations import final_copy
from harness.service import TOKEN, in_thread, ok


@pytest.fixture
def browser(shared):
    with shared.stranger() as browser:
        browser.login = browser.post("/login", data={"name": "auditor", "token": TOKEN})
        yield browser


def test_only_health_is_open(shared):
    described = ok(shared.get("/openapi.json"))["paths"]
    asked = [(method, re.sub(r"\{.*?\}", "1", path)) for path in described for method in described[path]]
    asked += [
        ("get", path) for path in ("/", "/log", "/ledger", "/cases/1", "/cases/1/report", "/openapi.json")
    ]
    asked += [("post", path) for path in ("/cases", "/cases/1/files", "/ledger", "/health/../api/cases")]
    with shared.stranger() as stranger:
        for method, path in asked:
            assert stranger.request(method, path).status_code == (200 if path == "/health" else 401), path
        for wrong in ("Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é".encode()):
            assert stranger.get("/api/cases", headers={"Authorization": wrong}).status_code == 401
        assert stranger.get("/api/cases", params={"token": TOKEN}).status_code == 401


@pytest.mark.parametrize(("path", "status"), [("/api/audits", b"401"), ("/login", b"413")])
def test_a_strangers_body_is_neither_awaited_nor_invited(shared, path, status):
    with shared.begin(path, 2**21, {"Expect": "100-continue"}) as connection:
        assert (
            connection.makefile("rb").read().split()[1] == status
        )  # Reading to the end shows that it closed.


def test_the_cookie_is_not_the_token_and_ends_with_logout(browser):
    cookie = browser.login.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    assert browser.get("/").status_code == 200
    browser.post("/logout", headers={"Origin": browser.url})
    assert browser.get("/", headers={"Cookie": cookie.partition(";")[0]}).status_code == 401


def test_a_session_expires(shared, monkeypatch):
    monkeypatch.setattr(auth, "SESSION_SECONDS", 0)
    with shared.stranger() as browser:
        assert browser.post("/login", data={"token": TOKEN}).status_code == 303
        assert browser.get("/").status_code == 401


def test_the_cookie_counts_only_on_the_tracers_own_pages(browser):
    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return browser.post("/cases", data={"title": "A leak"}, headers=headers).status_code

    assert status(origin=browser.url) == status(sec_fetch_site="same-origin") == 303
    assert status() == status(origin="null") == status(origin="http://127.0.0.1:1") == 401
    assert status(sec_fetch_site="same-site") == status(sec_fetch_site="cross-site") == 401
    assert browser.get("/api/cases", headers={"Sec-Fetch-Site": "same-site"}).status_code == 401


@pytest.mark.parametrize(("back", "location"), [("/cases/7", "/cases/7"), ("//elsewhere.invalid", "/")])
def test_logging_in_leads_back_to_the_tracer_only(shared, back, location):
    with shared.stranger() as browser:
        assert browser.post("/login", data={"token": TOKEN, "back": back}).headers["location"] == location


def test_the_log_says_who_asked_what_and_holds_no_token(tracer, federation):
    with tracer.stranger() as stranger:
        for _ in range(20):
            stranger.get(f"/api/cases?token={TOKEN}")
        assert "set-cookie" not in stranger.post("/login", data={"token": TOKEN + "x"}).headers
    tracer.headers["FedCIP-Auditor"] = "audit%20desk%0Aforged"
    report = ok(tracer.upload("/api/audits", final_copy(federation, "client-06")))
    audit, login, *refusals = ok(tracer.get("/api/log"))
    assert (audit["auditor"], audit["address"]) == ("audit desk?forged", "127.0.0.1")
    assert audit["detail"] == f"{report['leaks'][0]['sha256']} model.safetensors\nnamed: client-06"
    assert (login["auditor"], login["request"], login["status"]) == (None, "POST /login", 401)
    assert 1 <= len(refusals) <= 2
    assert ok(tracer.get("/api/log", params={"before": audit["id"], "limit": 1})) == [login]
    assert not any(TOKEN.encode() in file.read_bytes() for file in tracer.store.glob("cases.*"))


def test_no_verdict_is_given_that_the_log_could_not_take(tracer, federation, monkeypatch):
    monkeypatch.setattr(tracer.service.database, "log", lambda *_: [][0])
    response = tracer.upload("/api/audits", final_copy(federation, "client-06"))
    assert response.status_code == 500 and "client-06" not in response.text


def test_a_link_from_elsewhere_opens_a_page_and_a_second_login_ends_the_first(browser):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert browser.get("/", headers=link).status_code == 200
    assert browser.post("/cases", data={"title": "Forged"}, headers=link).status_code == 401
    browser.post("/login", data={"token": TOKEN})
    first = browser.login.headers["set-cookie"].partition(";")[0]
    assert browser.get("/", headers={"Cookie": first}).status_code == 401


def test_a_session_outlives_a_restart(federation, tmp_path):
    with in_thread(federation, tmp_path) as tracer, tracer.stranger() as browser:
        cookie = browser.post("/login", data={"token": TOKEN}).headers["set-cookie"].partition(";")[0]
    with in_thread(federation, tmp_path) as tracer, tracer.stranger() as browser:
        assert browser.get("/", headers={"Cookie": cookie}).status_code == 200
    with in_thread(federation, tmp_path, token="another") as tracer, tracer.stranger() as browser:
        assert browser.get("/", headers={"Cookie": cookie}).status_code == 401


def test_without_a_session_a_form_says_that_it_was_not_carried_out(shared):
    with shared.stranger() as browser:
        browser.headers["Accept"], browser.follow_redirects = "text/html", True
        assert "not carried out" in browser.post("/cases/1/files/0/withdraw", data={"note": "a"}).text
        assert "Log in" in browser.get("/cases/1/bundle").text
