"""A file of rows is whole or absent, and a job that was stopped goes on."""

import csv
import errno
import io
import os
import sys
from pathlib import Path

import pytest

import preftune
from preftune import PreftuneError
from preftune.cli import main
from preftune.commands.journal import Journal, journal_of
from tests.support.tiny import read_rows, turns, write_rows

ROWS = [{"prompt": f"Question {n}", "completion": f" reply {n}"} for n in range(9)]


@pytest.mark.parametrize(("command", "options"), [("score", {}), ("generate", {"max_new_tokens": 3})])
def test_a_stopped_job_leaves_no_file_and_goes_on(command, options, model_of, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "in.jsonl", [*ROWS[:2], {"completion": "no prompt"}, *ROWS[2:]])
    options = options | {
        "model": model_of("llama"),
        "data": data,
        "skip_bad_rows": True,
        "column_prefix": "new_",
    }
    call, add, added = getattr(preftune, command), Journal.add, []
    whole = call(**options)

    def stopping(journal, entry):
        added.append(entry)
        if len(added) == 5:
            raise KeyboardInterrupt
        return add(journal, entry)

    monkeypatch.setattr(Journal, "add", stopping)
    with pytest.raises(KeyboardInterrupt):
        call(**options, output="out.jsonl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl.unfinished"]
    with pytest.raises(PreftuneError, match="from another job: the model changed"):
        call(**options | {"model": model_of("gpt2")}, output="out.jsonl")
    call(**options, output="out.jsonl")
    assert len(added) == 1 + (9 if command == "score" else 10)
    assert read_rows(Path("out.jsonl")) == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("command", ["convert", "score", "generate", "pairs"])
def test_a_full_disk_gets_one_message(command, cli, model_of, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi", "answer": " Ho"}])
    model = [] if command == "convert" else ["--model", model_of("llama"), "--max_length", 16]
    code, _, err = cli(command, "--data", data, *model, "--output", "out.jsonl")
    assert (code, err.count("error:")) == (1, 1)
    assert "cannot write out.jsonl: No space left on device" in err
    assert not Path("out.jsonl").exists()


def test_a_spreadsheet_takes_no_text_for_anything_else_and_it_all_comes_back():
    texts = ["=1+1", "- a list", "@home", "+49 30", "007", "1/2", "3 May", "TRUE", "'quoted'", "é\r\nplain"]
    rows = [{"prompt": "Q", "chosen": text, "rejected": "No"} for text in texts]
    preftune.convert(data=rows, output="a.csv")
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["chosen"] for row in csv.DictReader(file)] == [*(f"'{t}" for t in texts[:-1]), texts[-1]]
    assert preftune.convert(data="a.csv") == rows
    chat = [{"prompt": turns("Hi"), "completion": turns("Hi", "=1")[1:], "label": False}]
    preftune.convert(data=chat, output="b.csv")
    assert preftune.convert(data="b.csv") == chat


def test_results_are_printed_where_standard_output_is_not_utf8(tmp_path, monkeypatch):
    write_rows(tmp_path / "日本.jsonl", ROWS)
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr(sys, "argv", ["preftune", "check", "--data", "日本.jsonl"])
    monkeypatch.setattr(main, "tune_process", lambda: None)
    with pytest.raises(SystemExit, match="0"):
        main.run()
    assert rb"\u65e5\u672c.jsonl" in out.buffer.getvalue()


def test_a_job_goes_on_from_a_release_that_lacked_an_option():
    Path("out.jsonl.unfinished").write_text('{"--seed": 1}\n{"row": 0}\n')
    with journal_of(Path("out.jsonl"), lambda: {"--seed": 1, "--newer": None}, resume=True) as journal:
        assert journal.done == 1
