"""A short, seeded pass of `python -m tests.fuzz`."""

from pathlib import Path

import pytest

from tests.fuzz import readers
from tests.fuzz.cases import try_case, write_case


@pytest.mark.parametrize("reader", readers.READERS)
def test_a_damaged_file_is_read_or_refused(reader):
    verdicts = set()
    for number in range(60):
        write_case(reader, 0, number, Path("case"), most_bytes=5000)
        verdicts.add(try_case(reader, Path("case")))
    assert verdicts == {"read", "refused"}


def test_the_fuzzer_sees_a_crash_and_a_hang(monkeypatch):
    def spin(_):
        while True:
            pass

    monkeypatch.setattr("tests.fuzz.cases.CPU_SECONDS", 0.02)
    monkeypatch.setitem(readers.READERS, "hang", (None, spin))
    monkeypatch.setitem(readers.READERS, "crash", (None, lambda _: {}["key"]))
    assert "CPU seconds" in try_case("hang", Path())
    assert "KeyError" in try_case("crash", Path())


@pytest.mark.parametrize(
    "text", ["{\n" + " " * 300_000 + "x", "{\n" * 2000], ids=["spaces", "bad records"]
)
def test_long_runs_in_json_are_read_quickly(text):
    Path("a.json").write_text(text)
    assert try_case("json", Path()) == "refused"
