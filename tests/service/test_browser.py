from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from fedcip_common.kit.handover import hand_over
from fedcip_tracer.bundle.archive import read_bundle
from harness.browser import add, choose, log_in, open_case, press
from harness.federations import final_copy, history, received, trace, trained
from harness.service import in_thread
from harness.suspects import to_safetensors
from tests.support.browser import behind_tls, chromium, overflows, watched_page
from tests.support.models import TINY

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}'&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def drop(page, path):
    """As from a file manager."""
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 200, "data": data})
    page.locator(".chosen").get_by_text(path.name, exact=True).last.wait_for()


def three_that_narrow(folder):
    """Cohorts are secret, so look for three of one member's models of which each rules someone out."""
    for name in history(folder).members:
        alone = {file: set(trace(folder, file).candidates) for file in received(folder, name)}
        for files in combinations([file for file in alone if alone[file]], 3):
            left = [set.intersection(*map(alone.get, files[:count])) for count in (1, 2, 3)]
            if left[0] > left[1] > left[2]:
                return files, left
    raise AssertionError("No three models narrow the candidates.")


def test_three_leaks_narrow_the_candidates_and_a_withdrawal_widens_them(browser, marks_only, tmp_path):
    files, left = three_that_narrow(marks_only)

    def candidates():
        return set(page.locator(".members .candidate th").all_inner_texts())

    with in_thread(marks_only, tmp_path) as tracer, watched_page(browser) as page:
        open_case(page, tracer)
        for file, expected in zip(files, left, strict=True):
            add(page, file, "a forum")
            assert candidates() == expected
        own = [str(len(trace(marks_only, file).candidates)) for file in files]
        assert page.locator(".funnel .value").all_inner_texts() == ["10", *own, str(len(left[-1]))]

        page.get_by_text("Withdraw this file").last.click()
        page.get_by_label("Why it should not count").last.fill("a test file")
        press(page, "Withdraw")
        assert candidates() == left[1] and "a test file" in page.inner_text("#withdrawn")
        assert all(url.startswith(tracer.url) for url in page.fetched)


def test_a_dropped_final_copy_gives_a_name_and_evidence(browser, tracer, federation, tmp_path):
    with watched_page(browser) as page:
        open_case(page, tracer)
        choose(page, {"name": "a.txt", "mimeType": "text/plain", "buffer": b"words"})
        page.get_by_role("button", name="Add to the case").click()
        assert "Cannot use the suspect a.txt" in page.get_by_role("alert").inner_text()
        page.get_by_role("button", name="Remove").click()

        drop(page, final_copy(federation, "client-04"))
        page.route("**/files", lambda route: None)
        page.get_by_role("button", name="Add to the case").click()
        page.get_by_role("progressbar").wait_for()
        drop(page, to_safetensors({"w": np.ones((2, 2))}, tmp_path / "unrelated"))
        page.unroute_all()  # Lets the upload through.
        assert page.inner_text("#verdict h2") == "client-04 is named"
        assert "less than one in a million" in page.inner_text("#verdict")
        press(page, "Add to the case")
        assert "unrelated no-evidence Nothing was found" in page.inner_text("#added")

        with page.expect_download() as download:
            page.get_by_role("link", name="Download the signed evidence").click()
        assert read_bundle(download.value.path()).statement.case.report.accused == ("client-04",)


def test_names_and_notes_stay_text_even_on_a_phone_without_scripts(browser, tmp_path):
    folder = trained(tmp_path / "run", task=TINY, federation={"clients": [MARKUP, "b", "c"], "fraction": 1.0})
    file = {"name": MARKUP, "mimeType": "text/html", "buffer": final_copy(folder, MARKUP).read_bytes()}
    options = {"java_script_enabled": False, "viewport": {"width": 380, "height": 700}}
    with in_thread(folder, tmp_path / "store") as tracer, watched_page(browser, **options) as page:
        open_case(page, tracer, MARKUP, MARKUP)
        choose(page, file)
        page.get_by_label("Where they were found").fill(MARKUP)
        with page.expect_navigation():
            page.get_by_role("button", name="Add to the case").click()
        for selector in (
            "h1",
            "#verdict h2 bdi",
            ".file h3 bdi",
            ".events bdi",
            ".note",
            ".members .named th",
        ):
            assert page.inner_text(selector) == MARKUP
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the report").click()
        download.value.save_as(report := tmp_path / download.value.suggested_filename)
        for url in (page.url, tracer.url, f"{tracer.url}/log", report.as_uri()):
            page.goto(url)
            assert MARKUP in page.inner_text("main") and not page.locator("img").count()
            assert not overflows(page)


def test_a_page_on_another_port_cannot_act_with_the_cookie(browser, tracer, shared):
    with watched_page(browser) as page:
        open_case(page, tracer)
        form = f'<form method="post" action="{tracer.url}/cases"><input name="title" value="forged"><button>'
        page.route(f"{shared.url}/", lambda route: route.fulfill(content_type="text/html", body=form))
        page.goto(shared.url)
        page.click("button")
        page.wait_for_url("**/login*")
    assert [case.title for case in tracer.service.cases()] == ["Forum leaks"]


def test_nothing_typed_or_chosen_is_lost_to_a_double_click_or_a_sessions_end(browser, tracer, federation):
    with watched_page(browser) as page:
        page.goto(tracer.url)
        log_in(page)
        page.get_by_label("Title of a new case").fill("Once")
        page.get_by_role("button", name="Open a case").dblclick()
        page.wait_for_url("**/cases/*")
        page.get_by_label("Where they were found").fill("a forum")
        page.reload()
        for name in ("client-01", "client-02"):
            drop(page, final_copy(federation, name))
        page.context.clear_cookies()
        page.get_by_role("button", name="Add to the case").click()
        with page.context.expect_page() as tab:
            page.get_by_role("link", name="Log in again").click()
        log_in(tab.value)
        tab.value.get_by_role("heading", name="Cases").wait_for()
        press(page, "Add to the case")
        page.get_by_text("Rename or close").click()
        press(page, "Close the case")
        assert not page.locator("form.upload").count()
    (case,) = tracer.service.database.cases()
    assert case.closed and [file.events[0].note for file in case.files] == ["a forum"] * 2


def test_folders_are_dropped_as_they_are(browser, story, tmp_path):
    hand_over(story.late, late := tmp_path / "late")
    (inner := tmp_path / "found" / "v1").mkdir(parents=True)
    final_copy(story.folder, "client-03").copy_into(inner)
    (inner / "README.md").write_text("Ours")
    with in_thread(story.owner, tmp_path / "store", story.early) as tracer, watched_page(browser) as page:
        open_case(page, tracer)
        drop(page, inner.parent)
        press(page, "Add to the case")
        page.get_by_role("link", name="Ledger").click()
        page.wait_for_url("**/ledger")
        drop(page, late)
        press(page, "Bring in")
        assert "is closed" in page.inner_text(".news") and "checkpoint is held" in page.inner_text(".news")
        (leak,) = tracer.case(1)["report"]["leaks"]
    assert (leak["name"], leak["accused"]) == ("found", ["client-03"])


def test_the_pages_work_behind_a_proxy_that_ends_tls(browser, tracer, federation, tmp_path):
    with behind_tls(tracer.url, tmp_path) as url, watched_page(browser, ignore_https_errors=True) as page:
        open_case(page, SimpleNamespace(url=url))
        add(page, final_copy(federation, "client-01"))
        assert page.inner_text("#verdict h2") == "client-01 is named"
        assert page.context.cookies()[0]["secure"] and all(each.startswith(url) for each in page.fetched)
