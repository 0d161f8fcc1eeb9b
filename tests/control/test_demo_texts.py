import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servetune.control.demo.texts import Texts, class_names, python_prose, read_texts
from servetune.errors import ServeTuneError

TEXTS = ("fine, really", "Zoë left")
LABELLED = Texts(TEXTS, ("1", "0"))


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_texts(tmp_path / name)


def test_pythons_prose_is_enough_for_the_gate_and_of_mixed_lengths():
    texts = python_prose().texts
    lengths = [len(text.split()) for text in texts]
    assert len(set(texts)) == len(texts) > 1500
    assert min(lengths) < 5 < 50 < max(lengths)


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.txt", "fine, really\n\n Zoë left", Texts(TEXTS)),
        ("a.txt", "\ufefffine, really\r\nZoë left\r\n", Texts(TEXTS)),
        ("a.txt", "fine, really\t1\nZoë left\t0\n".encode("utf-16"), LABELLED),
        ("a.tsv", "1\tfine, really\n0\tZoë left\n", LABELLED),
        ("a.tsv", "My export\n\nfine, really\t1\nZoë left\t0\n", LABELLED),
        ("a.tsv", '"so" dull\t0\n"unclosed\t1\n', Texts(('"so" dull', '"unclosed'), ("0", "1"))),
        ("a.csv", 'text,category\n"fine, really",1\n,\nZoë left,0\n', LABELLED),
        ("a.csv", "Title;;\nid;Label;Review Text\n7;1;fine, really\n8;0;Zoë left\n", LABELLED),
        ("a.CSV", 'text\n"fine, really"\nZoë left\n', Texts(TEXTS)),
        ("a.csv", '```csv\ntext,label\n"fine, really",1\nZoë left,0\n```\n', LABELLED),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, wanted):
    assert read(tmp_path, name, content) == wanted


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "", "holds no text"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.txt", "a\nZoë".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.csv", "text,label\na,1\nb, too,0\nc,1\n", "line 3: 3 columns"),
        ("a.csv", 'text,label\n"open,1\nb,0\n', "not valid CSV"),
    ],
)
def test_an_unreadable_file_is_explained(tmp_path, name, content, words):
    with pytest.raises(ServeTuneError, match=words):
        read(tmp_path, name, content)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.text('ab ,;"\n', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="") as file:
        rows = [("text", "label"), *((text, "1") for text in texts)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert read_texts(path) == Texts(tuple(texts), ("1",) * len(texts))


def test_labels_match_classes_by_name_or_number():
    classes = {0: "NEGATIVE", 1: "POSITIVE"}
    names = class_names(["1", "0.0", "positive", ""], classes)
    assert names == ["POSITIVE", "NEGATIVE", "POSITIVE", None]
    assert class_names(["card_arrival", "1"], classes) is None
    assert class_names([str(stars) for stars in range(1, 6)], classes) is None
