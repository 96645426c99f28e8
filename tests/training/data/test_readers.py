"""Files as people save them, through `mhc data`."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from functools import partial
from unittest import mock

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mhc_cli.main import main
from mhc_training.data.readers.prose import MAX_DOCUMENT
from mhc_training.data.readers.reading import MAX_RECORD
from mhc_training.data.readers.tables import MAX_TITLE_ROWS
from mhc_training.data.sources import DataOptions, open_source

DOCUMENTS = ["We the people, “free”; at a café.", "NA", "null", "007", 'She said "no",\n\nand left.', " 1e5"]

CHAT = [{"role": "user", "content": "Hi"}]
QUOTED_TSV = 'id\ttext\n1\t"Well, it began\n2\tand went on\n3\tand so it ended"\n'


def table(header=("id", "text"), delimiter=",", above="", between=""):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    for row in (header, *((index, text)[-len(header) :] for index, text in enumerate(DOCUMENTS))):
        writer.writerow(row)
        buffer.write(between)
    return above + buffer.getvalue()


def records(key="text"):
    return [{"id": index, key: text} for index, text in enumerate(DOCUMENTS)]


def json_lines(key="text", between="\n"):
    return between.join(json.dumps(record, ensure_ascii=False) for record in records(key))


def parquet(key="text"):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records(key)), buffer, row_group_size=2)
    return buffer.getvalue()


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
        archive.writestr(f"__MACOSX/._{name}", b"\0")
    return buffer.getvalue()


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read(capsys):
    def documents(data, *flags):
        assert main(["data", str(data), "--show", "999", *flags]) == 0
        printed = capsys.readouterr()
        documents.report = printed.err
        return [json.loads(line) for line in printed.out.splitlines()]

    return documents


FORMS = {
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "hint.csv": table(delimiter="|", above="sep=|\n"),
    "title.csv": table(above="Speeches, 1790-2020\n\n"),
    "declared.csv": table(delimiter="^", above="sep=^\n"),
    "close_title.csv": table(above="Speeches, 1790-2020\n"),
    "padded_title.csv": table(("No", "Text"), ";", above="Speeches;\n;\n"),
    "quoted_title.csv": table(delimiter=";", above='"Famous" speeches\n"In two\nlines"\n'),
    "most_titles.csv": table(above="Title\n\n" * MAX_TITLE_ROWS),
    "wrapped_header.csv": table(("Running\nnumber", "text")),
    "blank_lines.csv": table(above="\n", between="\n,\n"),
    "capital.CSV": table(("ID", " Text ")),
    "pandas_index.csv": table(("", "text")),
    "pandas_index.tsv": table(("", "text"), "\t"),
    "one_column.csv": table(("text",)),
    "one_column_title.csv": table(("text",), above="My corpus\n"),
    "clean.jsonl": json_lines(),
    "blank_lines.ndjson": json_lines(between="\n \n"),
    "capital.jsonl": json_lines("Text"),
    "only_field.jsonl": "\n".join(json.dumps({"content": text}) for text in DOCUMENTS),
    "strings.jsonl": "\n".join(map(json.dumps, DOCUMENTS)),
    "array.json": json.dumps(records(), indent=2, ensure_ascii=False),
    "strings.json": json.dumps(DOCUMENTS),
    "one_line.json": json.dumps(records()),
    "only_array.json": json.dumps({"rows": [{"content": text} for text in DOCUMENTS]}),
    "lines.json": json_lines(),
    "wrapped.json": json.dumps({"version": "one", "data": records()}),
    "columns.json": json.dumps({"id": [0], "text": DOCUMENTS}),
}
DECLARED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(save, read, name):
    for line_end in ("\n", "\r\n", "\r"):
        text = FORMS[name].replace("\n", line_end)
        assert read(save(name, text)) == DOCUMENTS
        assert read(save(name, text.encode("cp1252")), "--encoding", "cp1252") == DOCUMENTS
        for encoding in DECLARED:
            assert read(save(name, f"\ufeff{text}".encode(encoding))) == DOCUMENTS, encoding


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", parquet()),
        ("b.parquet", parquet("TEXT")),
        ("a.parquet.gz", gzip.compress(parquet())),
        ("a [1]::b.JSONL.GZ", gzip.compress(json_lines().encode())),
        ("a.csv.bz2", bz2.compress(table().encode("utf-16"))),
        ("a.json.xz", lzma.compress(json.dumps(records()).encode())),
        ("c4.json.gz", gzip.compress(json_lines().encode())),
        ("a.jsonl.zst", pa.compress(json_lines().encode(), "zstd", asbytes=True)),
        ("a.csv.lz4", pa.compress(table().encode(), "lz4", asbytes=True)),
        ("a.zip", zipped("a.csv", table())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parquet_and_compressed_files(save, read, name, content):
    assert read(save(name, content)) == DOCUMENTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_is_one_document(save, read, encoding):
    assert read(save("a.md", "\r\n  # Café\r\n\r\nIt’s open.\r\n\r\n".encode(encoding))) == ["  # Café\n\nIt’s open."]


@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "{}"), ("a.jsonl", '"{}"'), ("a.json", '"{}"'), ("a.csv", "{}"), ("a.tsv", "{}")]
)
@pytest.mark.parametrize("line", [2, 50, 20_000])
def test_one_stray_byte_in_utf_8_is_refused_with_its_line(save, refusal, name, form, line):
    lines = [form.format(text).encode() for text in ["text", *["Un café, déjà"] * 20_000]]
    lines[line - 1] = lines[line - 1].replace(b"Un ", b"Un\xa0")
    message = refusal("data", path := save(name, b"\n".join(lines)))
    assert f"{path}, line {line}: the byte 0xa0 is not valid UTF-8" in message
    assert "--encoding" in message


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("It’s a café", "cp1252"), ("Привет, мир", "cp1251"), ("状態", "shift_jis"), ("Café", "utf-16-le")],
)
def test_any_other_encoding_must_be_named(save, read, refusal, text, encoding):
    path = save("a.txt", text.encode(encoding))
    assert "--encoding" in refusal("data", path)
    assert read(path, "--encoding", encoding) == [text]


@pytest.mark.parametrize("encoding", DECLARED)
def test_a_byte_order_mark_overrules_the_flag(save, read, encoding):
    assert read(save("a.txt", "\ufeffCafé".encode(encoding)), "--encoding", "cp1252") == ["Café"]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv", ".tsv", "_saved"])
def test_questions_are_not_taken_without_their_answers(tmp_path, read, refusal, suffix):
    dataset = datasets.Dataset.from_list([{"question": "What is 2 + 2?", "answer": "4"}] * 2)
    writers = {
        ".jsonl": dataset.to_json,
        ".json": partial(dataset.to_json, lines=False),
        ".parquet": dataset.to_parquet,
        ".csv": dataset.to_csv,
        ".tsv": partial(dataset.to_csv, sep="\t"),
        "_saved": dataset.save_to_disk,
    }
    writers[suffix](path := tmp_path / f"sums{suffix}")
    assert "fields are 'question', 'answer'. Name the one that holds the text with --text-field" in refusal(
        "data", path
    )
    assert read(path, "--text-field", "Question") == ["What is 2 + 2?"] * 2
    assert read(path, "--text-field", "answer") == ["4"] * 2
    assert "A document is one field" in refusal("data", path, "--text-field", "question", "--text-field", "answer")


@pytest.mark.parametrize("content", ["Good film\nBad film\n", "Good film,1\nBad film,0\n", "1;Good film\n2;Bad film\n"])
def test_a_table_with_no_header_is_refused_and_loses_no_row(save, refusal, content):
    message = refusal("data", save("a.csv", content))
    assert "line 1: there is no field 'text'" in message
    assert "'Good film'" in message
    assert "If this row is not a header, add one" in message


@pytest.mark.parametrize(
    ("separator", "above"), [(",", ""), (", ", ""), ("|", ""), (",", "Films, by year\n\n"), (";", "Films, by year\n")]
)
def test_a_header_may_have_numbers_for_names(save, read, refusal, separator, above):
    path = save("a.csv", above + "review,2023,2024\nGood,1,2\nBad,3,4\n".replace(",", separator))
    assert read(path, "--text-field", "review") == ["Good", "Bad"]
    assert read(path, "--text-field", "2024") == ["2", "4"]
    assert "The fields are 'review', '2023', '2024'" in refusal("data", path)


def test_files_that_name_the_text_differently_are_read_together(save, read, refusal, tmp_path):
    save("a.jsonl", json_lines()), save("b.parquet", parquet("content")), save("c.csv", table(("id", "Body"), ";"))
    assert "may be repeated" in refusal("data", tmp_path, "--text-field", "text")
    flags = "--text-field", "content", "--text-field", "text", "--text-field", "body"
    assert read(tmp_path, *flags) == DOCUMENTS * 3


def test_a_parquet_files_only_column_is_its_text(read, tmp_path):
    pq.write_table(pa.table({"content": DOCUMENTS}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == DOCUMENTS
    assert "text taken from 'content', the only field" in read.report


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(save, name):
    def peak(lines):
        source = open_source(DataOptions(str(save(name, '"text"\n' + f'"{"word " * 200}"\n' * lines))))
        tracemalloc.start()
        try:
            assert sum(map(len, source.documents())) >= 1000 * lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < peak(3_000) + 1_000_000  # The larger file has 9 MB more.


@pytest.mark.parametrize("separator", ["\n\n", " "])
def test_a_very_long_text_file_is_cut_between_words(save, read, separator):
    words = [f"word{index}" for index in range(250_000)]
    documents = read(save("a.txt", separator.join(words)))
    assert len(documents) == 3
    assert max(map(len, documents)) <= MAX_DOCUMENT
    assert [word for document in documents for word in document.split()] == words


def test_records_longer_than_a_buffer(save, read):
    documents = ["word " * 50_000 + str(index) for index in range(3)]
    assert read(save("a.json", json.dumps([{"text": text} for text in documents]))) == documents
    assert read(save("a.csv", "\n".join(["text", *documents]))) == documents


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.csv", "text\nOne, two\nThree; four\ntext\n", ["One, two", "Three; four", "text"]),
        ("a.tsv", 'id\ttext\n1\t"No," she said\n2\tA 5" nail\n', ['"No," she said', 'A 5" nail']),
        ("a.csv", "id,text,,\n1,One,,\nid,text,,\n2,Two,,\n", ["One", "Two"]),
        ("a.csv", 'id, text\n1, "One, two"\n2, NA\n', ["One, two", "NA"]),
        ("a.csv", 'id, text\n1,"One, two"\n2, NA\n', ["One, two", "NA"]),
        ("a.json", r'[{"text": "One", "score": NaN, "cut": "\ud83d"}]', ["One"]),
        ("a.csv", "No.,text\n1,Good\n2,Bad\n,Fine\n4,Dull\n", ["Good", "Bad", "Fine", "Dull"]),
        ("a.csv", 'id, "text"\n1, "One"\n', ["One"]),
        ("a.csv", "Details,,Values\nid,text,score\n1,One,5\n", ["One"]),
        ("a.csv", "type,text\ntext,One\ncode,text\n", ["One", "text"]),
        ("a.csv", "Text,text\nOne,Two\n", ["Two"]),
        ("a.tsv", "tags, if any\ttext\na,b\tOne, two\n", ["One, two"]),
        ("a.jsonl", '{"Text": "One"}\n{"id": 2, "TEXT": "Two"}', ["One", "Two"]),
        ("a.json", '{"tags": ["a"], "text": "One"}', ["One"]),
        ("a.json", '{"name": "Set", "tags": ["a"], "data": [{"text": "One"}, {"text": "Two"}]}', ["One", "Two"]),
        ("a.jsonl", '\ufeff{"text": "One"}\n\ufeff{"text": "Two\u2028\u0085"}', ["One", "Two\u2028\u0085"]),
    ],
)
def test_awkward_files(save, read, name, content, documents):
    assert read(save(name, content)) == documents


def test_flags_settle_what_is_ambiguous(save, read):
    assert read(save("a.csv", "kind,body\ntext,One\ncode,Two\n"), "--text-field", "BODY") == ["One", "Two"]
    assert read(save("a.csv", "Author,Ann\nid,text\n1,One\n"), "--text-field", "text") == ["One"]
    wrapped = save("a.json", json.dumps({"version": 1, "data": records("body"), "tags": ["a"]}))
    assert read(wrapped, "--text-field", "body") == DOCUMENTS


def test_folders_and_globs(save, read, tmp_path):
    for name, content in {
        "b.txt": "Two",
        "a/a.jsonl": '"One"',
        ".git/c.txt": "x",
        "README.md": "x",
        "d.png": "x",
    }.items():
        save(name, content)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["One", "Two"]
    assert "README.md, " in read.report
    assert "d.png: left out" in read.report
    assert read(tmp_path / "*.txt") == ["Two"]


def test_what_is_passed_over_is_reported(save, read):
    assert read(save("a.csv", "Title\nid,text\n1,Café\n2,\n3, \n")) == ["Café"]
    assert "1 documents, 4 characters, 2 empty" in read.report
    assert "header on line 2" in read.report
    assert read(save("a.tsv", 'text\n"No," she said\n""\n')) == ['"No," she said']
    assert "1 empty" in read.report
    assert "--quoting none" in read.report
    assert read(save("a.jsonl", '{"text": null}\n{"text": "One"}')) == ["One"]
    assert "1 empty" in read.report


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "One"}\n\n{"text": "Tw', ", line 3: this is not valid JSON"),
        ("a.jsonl", '{"text": "One"}\n{"body": "Two"}', ", line 2: there is no field 'text'. The fields are 'body'"),
        ("a.jsonl", '{"title": "Set"}\n{"text": "One"}', ", line 2: the fields are 'text', but the records before"),
        ("a.jsonl", '{"q": "One"}\n{"q": "Two", "a": "2"}', ", line 2: the fields are 'q', 'a', but the records"),
        ("a.jsonl", '{"Text": "One", "TEXT": "Two"}', ", line 1: the text could be in any of 'Text', 'TEXT'"),
        ("a.jsonl", json.dumps(records(), indent=2), ", line 1: this is an array"),
        ("a.parquet", parquet("body"), ", row 1: there is no field 'text'. The fields are 'id', 'body'"),
        ("a.jsonl", '{"text": "One"}\n{"text": ["Two"]}', ", line 2: text was expected, but this is list"),
        ("a.jsonl", '{"title": "One", "body": "Two"}', ", line 1: there is no field 'text'. The fields are 'title'"),
        ("a.jsonl", '{"input_ids": [1, 2]}', ", line 1: text was expected, but this is list"),
        ("a.tsv", QUOTED_TSV, ", line 2: a double quote opens here and closes on line 4"),
        ("a.jsonl", r'{"text": "\ud83d"}', ", line 1: the text has half of a surrogate pair"),
        ("a.jsonl", '{"a":' * 100_000, ", line 1: this JSON cannot be read"),
        ("a.json", "[" * 100_000, ": this JSON cannot be read"),
        ("a.json", '{\n"text": "One"}\n{\n"text": "Two"}', ", line 3: this is not valid JSON (Extra data). Put each"),
        ("a.json", '["One", {"id": 2}, {"text": "Three"}]', ", record 2: text was expected, but this is int"),
        ("a.json", '[\n{"text": "One"},\n{"text":\n oops}]', ", line 4: this is not valid JSON"),
        ("a.json", '[\n{"text": "One"}\n', ", line 3: this is not valid JSON"),
        ("a.csv", "id,text\n1,One\n2,Two, three\n", ", line 3: the header on line 1 has 2 cells and this row has 3"),
        ("a.csv", "text,id\nOne,1\nTwo\nThree,3\n", ", line 3: the header on line 1 has 2 cells and this row has 1"),
        ("a.csv", 'id,text\n1,One\n2,"Two\n3,Three\n', ", line 3: a double quote is never closed"),
        ("a.csv", "kind,body\ntext,One\ncode,Two\n", ", line 2: this row has a cell 'text', but line 1 could be"),
        ("a.csv", ",kind,body\n\n0,code,\n1,text,Two\n", ", line 4: this row has a cell 'text', but line 1 could be"),
        ("a.csv", 'id,body\n1,"Some\ntext\nhere"\n2,Two\n', ", line 1: there is no field 'text'"),
        ("a.csv", "Title\n" * (MAX_TITLE_ROWS + 1) + table(), ", line 1: there is no field 'text'"),
        ("a.csv", ",,\n", ", line 1: there is no field 'text'"),
        ("a.csv", "sep=;\n", ", line 1: there is no field 'text'"),
        ("a.csv", "text,text\nOne,Two\n", ", line 1: the text could be in any of 'text', 'text'. Rename"),
        ("a.json", '{"text": "About", "data": [{"text": "One"}]}', ": there is text in several parts"),
        ("a.json", '{"train": [{"text": "One"}], "test": [{"text": "Two"}]}', ": there is text in several"),
        ("a.txt", "Hello\nПривет".encode("cp1251"), ", line 2: the byte 0xcf is not valid UTF-8"),
        ("a.txt", "One\nTwo".encode("utf-16")[:-1], ": it cannot be read ('utf-16-le' codec can't decode"),
        ("a.txt", b"\xef\xbb\xbfCaf\xe9", ", line 1: the byte 0xe9 is not valid UTF-8, which the file's byte-order"),
        ("a.txt", b"PK\3\4\0 and so on", ", line 1: there is a zero byte"),
        ("a.jsonl.gz", gzip.compress(json_lines().encode())[:-20], ": it cannot be read"),
        ("a.jsonl.zst", b"not zstd", ": it cannot be read"),
        ("a.jsonl.lz4", b"this is not lz4", ": it cannot be read"),
        ("a.parquet", parquet()[:-20], ": it cannot be read"),
        ("a.zip", "not a zip", ": it cannot be read"),
        ("a.txt", " \n", " has no text"),
        ("a.csv", "", " has no text"),
        ("a.json", "\n", " has no text"),
        ("a.xlsx", "", " has no file of a known format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_file_and_line(save, refusal, name, content, message):
    path = save(name, content)
    assert f"{path}{message}" in refusal("data", path)


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '"a"\n"{}"'), ("a.json", '["a",\n"{}"]'), ("a.csv", "text\n{}")]
)
def test_a_record_past_the_limit_is_refused(save, refusal, name, form):
    message = refusal("data", save(name, form.format("x" * (MAX_RECORD + 1))))
    assert " 2: this record is over the limit of 10,000,000 characters" in message


def test_a_json_file_is_read_up_to_its_limit_and_json_lines_beyond_it(save, read, refusal, monkeypatch):
    content = json.dumps(records(), indent=2)
    monkeypatch.setattr("mhc_training.data.readers.records.MAX_JSON", len(content))
    assert read(save("a.json", content)) == DOCUMENTS
    message = refusal("data", save("a.json", content + " "))
    assert f"over the limit of {len(content):,} characters. Save it as JSON Lines" in message
    assert read(save("a.json", f"{json_lines()}\n" * 10)) == DOCUMENTS * 10


def test_names_and_flags_that_fit_nothing(save, refusal, tmp_path):
    path = save("a.jsonl", json_lines())
    assert "missing.jsonl does not exist" in refusal("data", "missing.jsonl")
    assert "No file matches" in refusal("data", tmp_path / "*.csv")
    assert "there is no field 'body'. The fields are 'id', 'text'" in refusal("data", path, "--text-field", "body")
    assert "--stream does not apply" in refusal("data", path, "--stream")
    assert "not an encoding" in refusal("data", path, "--encoding", "hex")
    assert "could not be loaded from the Hub" in refusal("data", "nobody/nothing")


def test_a_flag_settles_a_field_beside_a_chat_and_quotes(save, read):
    assert read(save("a.jsonl", json.dumps({"prompt": "One", "messages": CHAT})), "--text-field", "prompt") == ["One"]
    assert read(save("a.tsv", QUOTED_TSV), "--quoting", "none") == [
        '"Well, it began',
        "and went on",
        'and so it ended"',
    ]
    assert read(save("a.tsv", QUOTED_TSV), "--quoting", "standard") == [
        "Well, it began\n2\tand went on\n3\tand so it ended"
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl", "dev.jsonl"],
        ["wiki.train.jsonl", "wiki_test_1.jsonl", "valid-00.jsonl"],
        ["train/a.jsonl", "test/a.jsonl", "val/a.jsonl"],
        [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "test", "validation")],
    ],
)
def test_splits_are_those_that_datasets_finds(save, read, tmp_path, names):
    for name in names:
        save(name, json.dumps({"text": name}))
    theirs = datasets.load_dataset(str(tmp_path))
    assert read(tmp_path) == read(tmp_path / "**/*.jsonl") == list(theirs["train"]["text"]) == names[:1]
    assert "in another split" in read.report
    for split in ("test", "validation"):
        assert read(tmp_path, "--split", split) == list(theirs[split]["text"])
    assert read(tmp_path, "--split", "all") == sorted(names)
    assert read(tmp_path / names[1]) == names[1:2]


@pytest.mark.parametrize(("name", "split"), [("test.txt", "test"), ("training-notes.txt", "train")])
def test_a_splits_file_beside_others_is_ambiguous(save, read, refusal, tmp_path, name, split):
    save("corpus.txt", "One"), save(name, "Two")
    assert f"named for {split}, and others" in refusal("data", tmp_path)
    assert read(tmp_path, "--split", split) == ["Two"]
    assert read(tmp_path, "--split", "all") == ["One", "Two"]


def test_a_folder_from_save_to_disk(read, refusal, tmp_path):
    parts = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "test")}
    parts["test"].save_to_disk(tmp_path / "one")
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "both")
    assert read(tmp_path / "one") == read(tmp_path / "both", "--split", "test") == ["test"]
    assert read(tmp_path / "both") == ["train"]
    assert "Name it as a --data of its own" in refusal("data", tmp_path)


def test_an_archives_index_is_read_as_often_for_any_number_of_members(read, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(200):
            archive.writestr(f"{index:03}.txt", f"Text {index}")
    monkeypatch.setattr("mhc_training.data.files.ZipFile", opener := mock.Mock(wraps=zipfile.ZipFile))
    assert read(tmp_path / "a.zip") == [f"Text {index}" for index in range(200)]
    assert opener.call_count == 3  # The archive is opened to list, to check and to show its files.
