"""The files in format_1/ are as the first release wrote them, and must open for good."""

import shutil
from pathlib import Path

import preftune
from tests.support import tiny

STORED = Path(__file__).with_name("format_1")


def test_its_recipe_repeats_and_its_record_is_obeyed(tmp_path):
    tiny.save_model("base", "llama")
    tiny.write_rows(tmp_path / "pairs.jsonl", tiny.PAIRS)
    preftune.dpo(config=STORED / "config.yaml")
    shutil.copy(STORED / "preftune.json", "run")
    figures = preftune.eval(model="run", data="pairs.jsonl")
    assert (figures["ranked_by"], figures["accuracy"], figures["likelihood_accuracy"]) == (
        "implicit_reward",
        1,
        0.4,
    )
    assert figures["rows"]["noted"] == {"answer_cut": 1, "empty_answer": 1, "prompt_cut": 1}
