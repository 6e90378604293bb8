from itertools import combinations

import pytest

from fedcip_tracer.bundle.archive import read_bundle
from harness.federations import final_copy, history, received, trace, trained
from harness.service import TOKEN, in_thread
from tests.support.browser import chromium, overflows, watched_page
from tests.support.models import TINY

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}'&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def open_case(page, tracer, title="Forum leaks", auditor="auditor"):
    page.goto(tracer.url)
    page.get_by_label("Your name").fill(auditor)
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Log in").click()
    page.get_by_label("Title of a new case").fill(title)
    page.get_by_role("button", name="Open a case").click()
    page.wait_for_url("**/cases/*")


def submit(page, note=""):
    page.get_by_label("Where they were found").fill(note)
    with page.expect_navigation():
        page.get_by_role("button", name="Add to the case").click()


def add(page, file, note=""):
    page.set_input_files("[type=file]", file)
    submit(page, note)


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
        with page.expect_navigation():
            page.get_by_role("button", name="Withdraw").click()
        assert candidates() == left[1] and "a test file" in page.inner_text("#withdrawn")
        assert all(url.startswith(tracer.url) for url in page.fetched)


def test_a_dropped_final_copy_gives_a_name_and_evidence(browser, tracer, federation):
    with watched_page(browser) as page:
        open_case(page, tracer)
        page.set_input_files("[type=file]", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"words"})
        page.get_by_role("button", name="Add to the case").click()
        assert "Cannot use the suspect a.txt" in page.get_by_role("alert").inner_text()

        page.set_input_files("[type=file]", final_copy(federation, "client-04"))
        dragged = page.evaluate_handle(
            """() => {
                const data = new DataTransfer(), input = document.querySelector("[type=file]");
                data.items.add(input.files[0]);
                input.form.reset();
                return data;
            }"""
        )
        page.dispatch_event(".drop", "drop", {"dataTransfer": dragged})
        held = []
        page.route("**/files", lambda route: held.append(route))
        page.get_by_role("button", name="Add to the case").click()
        page.get_by_role("progressbar").wait_for()
        page.unroute_all()  # Lets the upload through.
        assert page.inner_text("#verdict h2") == "client-04 is named"

        with page.expect_download() as download:
            page.get_by_role("link", name="Download the signed evidence").click()
        assert read_bundle(download.value.path()).statement.case.report.accused == ("client-04",)


def test_names_and_notes_stay_text_even_on_a_phone_without_scripts(browser, tmp_path):
    folder = trained(tmp_path / "run", task=TINY, federation={"clients": [MARKUP, "b", "c"], "fraction": 1.0})
    file = {"name": MARKUP, "mimeType": "text/html", "buffer": final_copy(folder, MARKUP).read_bytes()}
    options = {"java_script_enabled": False, "viewport": {"width": 380, "height": 700}}
    with in_thread(folder, tmp_path / "store") as tracer, watched_page(browser, **options) as page:
        open_case(page, tracer, MARKUP, MARKUP)
        add(page, file, MARKUP)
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
