import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import UserError
from toolkit.data import Record, json_records, read_records
from toolkit.support import decoding

ROWS = [
    {"prompt": 'Say "café", twice; then\nstop', "completion": "café – café"},  # noqa: RUF001
    {"prompt": "[1, 2]", "completion": "{}"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", rows=ROWS, header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(name, data=None, notes=None, **limits):
    if data is not None:
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    notify = (notes if notes is not None else []).append
    return list(read_records(Path(name), notify, {"prompt", "completion"}, **limits))


def values(records):
    return [{Record.key(key): cell for key, cell in record.value.items()} for record in records]


def problems(records):
    return {record.line: record.problem for record in records if record.problem}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n \r\n")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.encode("cp1252")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2).replace("}\n]", "},\n]")),
        ("a.json", json.dumps(ROWS, indent=0)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("export", JSONL),
        ("a.csv", "\ufeff" + table()),
        ("a.csv", table(";").encode("cp1252")),
        ("a.csv", "sep=;\r\n" + table(";") + ";\r\n\r\n"),
        ("a.csv", "Prompts, May 2024\n\n" + table(header=("Prompt ", " COMPLETION"))),
        ("a.csv", "Prompt;\n" + table(";")),
        ("a.csv", table(rows=ROWS[:1]) + table(rows=ROWS[1:])),
        ("a.tsv", table("\t")),
        ("a.txt", table("\t").encode("utf-16")),
        ("a.csv.gz", gzip.compress(table("|").encode(), mtime=0)),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(name, data):
    assert values(read(name, data)) == ROWS


def test_parquet_is_known_by_its_content():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "shard-0")
    records = read("shard-0")
    assert values(records) == ROWS
    assert records[1].error("bad", "").message == "shard-0, row 2: bad."


def test_a_title_is_mentioned_and_rows_keep_their_lines():
    notes = []
    records = read("a.csv", "Export\n\n" + table() + 'one cell\na,b,c\na,"b" c\na,b\n', notes)
    assert [record.line for record in records] == [4, 6, 7, 8, 9, 10]
    assert problems(records) == {
        7: "the header has 2 cells, and this row has 1",
        8: "the header has 2 cells, and this row has 3",
        9: "a quote is out of place",
    }
    assert "header is on line 3" in notes[0].message


def test_a_tab_separated_cell_may_start_with_a_quote():
    (record,) = read("a.tsv", 'prompt\tcompletion\n"Hi," she said\tok\n')
    assert record.value == {"prompt": '"Hi," she said', "completion": "ok"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", 'prompt,completion\n"open,a\nb,c\n', "lines 2 to 3: the row's end cannot"),
        ("a.csv", "prompt,Prompt,completion\na,b,c\n", 'two columns are named "prompt"'),
        ("a.txt", "Once upon a time\n", "neither JSON nor a table"),
        ("a.json", '[\n {"a": 1},\n {"a": 2}', "line 1: the array is never closed"),
        ("a.json", '[{"a": 1}, {"a": oops}, {"a": 3}]', "line 1: not valid JSON"),
        ("a.json", '[\n{"a": oops}, {"a": 3}\n]', "line 2: not valid JSON"),
        ("a.tsv", 'prompt\tcompletion\na\t"it is\nb\t6"\n', "or a row on each line"),
        ("a.xlsx", "", "is a .xlsx file"),
    ],
)
def test_a_fault_that_could_hide_rows_ends_the_reading(name, data, message):
    with pytest.raises(UserError, match=message):
        read(name, data)


@pytest.mark.parametrize("template", ["{}\n", "[\n{}\n]"], ids=["lines", "array"])
def test_every_bad_record_is_named_and_the_rest_are_read(template):
    good = '{"a": "\u2028"}'
    lines = [
        good,
        '{"a": oops}',
        '{"a": 1, "a": 2}',
        '{"a": ' + "[" * 64 + "]" * 64 + "}",
        '{"a": ' + "[" * 5000,
        '{"a": "' + "x" * 9000 + '"}',
        '{"a": ' + "1" * 5000 + "}",
        good,
        '{"a": }',
    ]
    is_array = template.startswith("[")
    records = read(
        "a.json", template.format((",\n" if is_array else "\n").join(lines)), max_chars=8000
    )
    assert {line - is_array: text[:29] for line, text in problems(records).items()} == {
        2: "not valid JSON (Expecting val",
        3: 'the key "a" appears twice, wi',
        4: "the record is nested more tha",
        5: "the record is nested more tha",
        6: "the record is over 8,000 char",
        7: "a number is too long",
        9: "not valid JSON (Expecting val",
    }
    assert [record.value for record in records if not record.problem] == [{"a": "\u2028"}] * 2


def test_a_number_prints_as_the_file_has_it():
    (record,) = read("a.jsonl", '{"a": 1.50, "b": 1e3}')
    assert [str(number) for number in record.value.values()] == ["1.50", "1e3"]
    assert record.value == {"a": 1.5, "b": 1000}


_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


@given(st.lists(st.fixed_dictionaries({"a": _JSON}), max_size=5), st.sampled_from([None, 0, 2]))
def test_an_array_reads_as_json_reads_it_wherever_the_blocks_end(rows, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_BLOCK_BYTES", 23)
        patch.setattr(json_records, "_FIRST_TRY_CHARS", 32)
        assert [record.value for record in read("a.json", json.dumps(rows, indent=indent))] == rows


@pytest.mark.parametrize("indent", ["", "    "])
def test_a_bad_record_that_is_out_of_line_hides_no_other(indent):
    text = json.dumps([{"a": [{"b": n}]} for n in range(4)], indent=2)
    records = read("a.json", text.replace("  {\n", indent + "{ oops\n", 1))
    assert records[0].problem.endswith("it is taken to end at line 8")
    assert [record.value["a"][0]["b"] for record in records[1:]] == [1, 2, 3]


def test_parquet_adds_no_keys_and_no_digits():
    columns = {
        "call": [{"city": "Paris"}, {"x": "1"}],
        "score": pyarrow.array([0.1, 2], pyarrow.float32()),
        "when": pyarrow.array([1, 2], pyarrow.timestamp("ns")),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    when = "1970-01-01 00:00:00.000000001"
    assert read("a.parquet")[0].value == {"call": {"city": "Paris"}, "score": "0.1", "when": when}


def test_windows_1252_may_have_accents_side_by_side():
    (record,) = read("a.csv", "prompt;completion\nGröße;Grüße, ação\n".encode("cp1252"))
    assert record.value == {"prompt": "Größe", "completion": "Grüße, ação"}
