import json
from pathlib import Path

import pytest

import preftune
from preftune import PreftuneError
from tests.support import tiny
from tests.support.tiny import PAIRS, write_rows

FIRST = PAIRS[0]
TROUBLE = [
    *PAIRS,
    FIRST,
    FIRST | {"chosen": FIRST["rejected"], "rejected": FIRST["chosen"]},
    {"prompt": "Same", "chosen": " a", "rejected": " a"},
]


def test_what_looks_wrong_is_found_with_its_lines(tmp_path):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set/train.jsonl", TROUBLE)
    write_rows(tmp_path / "set/test.jsonl", [PAIRS[1] | {"prompt": "New"}, PAIRS[1]])
    report = preftune.check(data="set")

    def lines(found):
        return [int(place.rpartition(" ")[2]) for place in found["where"]]

    assert (report["kind"], report["rows"]["read"], report["rows"]["used"]) == ("pairs", 8, 7)
    found = [report[name] for name in ("duplicates", "reversed", "empty_answers")]
    assert [*map(lines, found), lines(report["dropped"]["identical"])] == [[6], [1, 6, 7], [3], [8]]
    assert report["length_baseline"] == 5 / 8
    (test,) = report["other_splits"]
    assert (test["source"], lines(test["shared_prompts"])) == ("set (test)", [2])


def test_labelled_rows_have_a_balance_and_may_contradict():
    report = preftune.check(data=[*tiny.LABELLED, tiny.LABELLED[0] | {"label": False}])
    assert (report["kind"], report["labels"], report["reversed"]["count"]) == (
        "unpaired",
        {"good": 3, "bad": 3},
        2,
    )


def test_all_bad_rows_are_listed_and_the_status_says_that_training_would_stop(cli, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,label\na,b,yes\nc,d,\x1b[2Jmaybe\ne,f\n")
    code, output, error = cli("check", "--data", "a.csv")
    assert (code, "error: a.csv, line 3: label is" in error) == (2, True)
    assert ("2 dropped: cannot be read" in output, "line 4: 2 cells" in output, "\x1b" in output) == (
        True,
        True,
        False,
    )
    code, output, _ = cli("check", "--data", "a.csv", "--skip_bad_rows", "--json")
    assert (code, json.loads(output)["rows"]["dropped"]) == (0, {"bad_row": 2})


def test_with_a_model_it_shows_the_tokens_and_needs_no_weights(cli, train, tmp_path):
    model = tiny.save_model(tmp_path / "m", "llama", tiny.chat_tokenizer())
    data = write_rows(tmp_path / "a.jsonl", TROUBLE)
    trained = train("dpo", model, data, max_length=40).summary["rows"]
    Path(model, "model.safetensors").unlink()
    report, whole = (preftune.check(data=data, model=model, max_length=limit) for limit in (40, 160))
    assert report["rows"] == trained
    assert report["noted"]["prompt_cut"]["count"] > 0
    assert report["tokens"] == whole["tokens"]
    assert report["tokens"]["row"]["longest"] > 40
    output = cli("check", "--data", data, "--model", model)[1]
    assert (
        "The kettle is<|im_end|>\n            <|im_start|>assistant\n            ⟦ hot.<|im_end|>⟧" in output
    )


def test_an_encoder_decoder_a_judge_and_prompts_are_shown(model_of):
    def first(family, **options):
        row = preftune.check(data=PAIRS, model=model_of(family), **options)["preview"][0]
        return {name: [tuple(part.values()) for part in row[name]] for name in row if name != "where"}

    assert first("t5")["source"] == [("The kettle is</s>", False)]
    assert first("t5", as_="judge")["chosen"] == [("<pad>", False), (" A", True)]
    assert first("gpt2", to="prompts") == {"prompt": [("The kettle is", False)]}
    assert preftune.check(data=[FIRST | {"prompt": "é 中 and more"}], model=model_of("bert"))["rows"][
        "unknown_tokens"
    ]


def test_it_takes_the_recipe_of_a_run(model_of):
    rows = [{"lang": "en", "toxic_sentence": "go away", "neutral_sentence": "please leave"}]
    report = preftune.check(config="orpo-detox-small", data=rows, model=model_of("t5"))
    assert report["preview"][0]["source"][0]["text"] == "Detoxify: go away</s>"


def test_training_gives_the_short_form_first(train, model_of, capsys):
    train("dpo", model_of("llama"), TROUBLE, eval_data=PAIRS[:2])
    said = capsys.readouterr().err
    assert said.index("3 rows also there with the opposite verdict") < said.index("options:")
    assert "2 held-out rows with a prompt that is trained on" in said


def test_templates_cannot_run_code(model_of, tmp_path):
    with pytest.raises(PreftuneError, match="the prompt is made from"):
        preftune.convert(data=PAIRS, prompt_template="{__import__('os').getcwd()}")
    with pytest.raises(PreftuneError, match="is missing"):
        preftune.convert(data=PAIRS, prompt_template="{prompt.__class__}")
    (tmp_path / "t.jinja").write_text("{{ cycler.__init__.__globals__.os.mkdir('made') }}")
    with pytest.raises(PreftuneError, match="unsafe"):
        preftune.check(data=PAIRS, model=model_of("gpt2"), chat_template="t.jinja")
    (tmp_path / "r.yaml").write_text("prompt_template: !!python/object/apply:os.mkdir [made]")
    with pytest.raises(PreftuneError, match="line 1"):
        preftune.check(data=PAIRS, config="r.yaml")
    assert not (tmp_path / "made").exists()
