import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcip import text
from fedcip_textwm import reading
from fedcip_textwm.documents import write_csv

ROWS = [("Awful; simply, awful", "bad"), ('A "fine"\tfilm\nin two lines', "good"), ("Très 好", "good")]
CLEAN = text.Documents(*map(list, zip(*ROWS, strict=True)))


def table(rows=ROWS, header=("text", "label"), **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows([header, *rows])
    return out.getvalue()


SAVED = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.txt": table(delimiter="\t"),
    "marked.csv": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "capitals.csv": table(header=(" TEXT", "Label ")),
    "other-names.csv": table(header=("review", "sentiment")),
    "more-columns.csv": table([(b, 7, a, "") for a, b in ROWS], ("label", "id", "text", "")),
    "blank-rows.csv": table([(), ROWS[0], ("", " "), *ROWS[1:], ()]),
    "title.csv": "Reviews, by label\r\n\r\n" + table(delimiter=";"),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "lines.jsonl": "\n\n".join(json.dumps({"Label": b, "text": a}) for a, b in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(SAVED[name].encode()))
    assert text.read(tmp_path / name) == text.read(tmp_path / f"{name}.gz") == CLEAN


def test_a_folder_for_each_class(tmp_path):
    for index, (document, label) in enumerate(ROWS):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{index}.txt").write_text(document, "utf-8-sig")
    (tmp_path / "good/.DS_Store").write_bytes(b"\xff")
    (tmp_path / "README").write_text("Not a document.")
    assert text.read(tmp_path) == CLEAN


def test_a_field_may_be_longer_than_the_csv_modules_limit(tmp_path):
    (tmp_path / "long.csv").write_text(table([("word, " * 50_000 + "end", "good")]))
    assert len(text.read(tmp_path / "long.csv").texts[0]) == 300_003


def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 15)
    (tmp_path / "data.csv").write_text(table(), "utf-8")
    with pytest.raises(text.TextInputError, match="limit of 15 characters"):
        text.read(tmp_path / "data.csv")


def test_a_file_may_have_no_header_another_encoding_or_texts_that_spill(tmp_path):
    (tmp_path / "plain.csv").write_text(table(ROWS[1:], ROWS[0]), "utf-16")
    assert text.read(tmp_path / "plain.csv", text_column="1", label_column=2, encoding="utf-16") == CLEAN
    (tmp_path / "spam.csv").write_bytes(b"v1,v2,,,\nham,Caf\xe9?,,,\nspam,Win,now,ok,\n")
    found = text.read(tmp_path / "spam.csv", text_column="v2", label_column="v1", encoding="latin-1")
    assert found == (["Café?", "Win,now,ok"], ["ham", "spam"])


def test_columns_can_be_named(tmp_path):
    (tmp_path / "data.csv").write_text(table(header=("Avis", "Note")), "utf-8")
    assert text.read(tmp_path / "data.csv", text_column="avis", label_column="NOTE") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is a header"),
        (b"fine,good\nawful,bad\n", "--text-column"),
        (b"text,label\n", "no documents"),
        (b"review,message,label\na,b,c\n", "could be the text"),
        (b"text,label\nfine,good\nwell, awful,bad\n", "row 3: there are 3 fields"),
        (b'text,label\n"fine,good\nawful,bad\n', "row 2: a quote is not closed"),
        (b"text,label\nfine,\n", "row 2: this row lacks"),
        (table().encode("utf-16"), "not UTF-8"),
        ("text,label\ntrès,good".encode("cp1252"), "not UTF-8"),
        (b'{"text": "a", "label": 1}\n{"text": ', "line 2: not JSON Lines"),
        (b'{"text": null, "label": 1}', "not a string"),
        (b'{"text": "a", "label": [1]}', "one word or number"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(tmp_path, content, message):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(text.TextInputError, match=message):
        text.read(tmp_path / "data.csv")


def test_a_spreadsheet_finds_no_formula_in_what_is_written(tmp_path):
    write_csv(tmp_path / "train.csv", ["=1+1", "@sum", "- a dash"], [-1, "+x", 1])
    assert (tmp_path / "train.csv").read_text().splitlines()[1:] == [" =1+1,-1", " @sum, +x", " - a dash,1"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")), min_size=1, max_size=5))
def test_what_is_written_is_read_back(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("written") / "train.csv"
    write_csv(path, texts, range(len(texts)))
    assert text.read(path) == ([each.strip() for each in texts], [str(n) for n in range(len(texts))])
