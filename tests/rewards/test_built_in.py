import json
from pathlib import Path

import pytest
import yaml

import preftune
from preftune import PreftuneError
from preftune.config.importing import BUILT_IN_REWARDS
from preftune.generation.generator import Generated
from preftune.generation.local_sampler import LocalSampler
from preftune.rewards.built_in import BUILT_IN
from tests.support import tiny
from tests.support.reinforcement import ROWS

SCHEMA = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
CASES = [
    (
        "exact_match",
        "Paris",
        ["paris.", " PARIS ", "<think>Rome?</think>Paris", "So <answer>Paris</answer>"],
        ["Paris!", "In Paris", "<think>Paris"],
    ),
    ("exact_match", 4.0, ["4", r"\boxed{4}"], ["44"]),
    (
        "numeric_match",
        1200,
        ["It is 1,200.", "1200.0", "5 - 3 = $1200", "1.2e3", r"\boxed{1200} of 7"],
        ["-1200", "1200 or 7", "1201", "", "9" * 5000],
    ),
    ("numeric_match", "So 3 + 4.\n#### -7", ["-7", "x = −7", "-$7"], ["10-7", "7"]),
    ("numeric_match", "0.5", ["1/2", ".5", r"\frac{1}{2}", "0.50"], ["5", "1/0", "0.51"]),
    ("numeric_match", "1/6", ["0.166667", "#### Step 2\nIt is 1/6."], ["0.1667", "1/2e3"]),
    ("numeric_match", 1000, [r"\boxed{1{,}000}", "\\boxed{1000}\n#### Check 2"], []),
    ("numeric_match", 123456789, ["123456789"], ["123456788"]),
    (
        "accuracy_reward",
        r"\frac{1}{3}",
        [r"So \boxed{\frac{2}{6}}", "It is $1/3$"],
        [r"\boxed{\frac{1}{2}}", "No idea"],
    ),
    (r"regex_match=^\d*,\d$", None, ["12,3", " 1,2\n"], ["a1,2"]),
    (
        "json_schema=schema.json",
        None,
        ['{"n": 1}', '```json\n{"n": 2}\n```'],
        ['{"n": "1"}', '{"n": NaN}', "{", "[" * 9999],
    ),
    (
        "think_format_reward",
        None,
        ["<think>a\nb</think>c"],
        ["c", "<think>a", "a<think></think>", "<think><think></think>"],
    ),
]


def test_the_names_that_options_know_are_those_that_exist():
    assert set(BUILT_IN_REWARDS) == set(BUILT_IN) == {name.partition("=")[0] for name, *_ in CASES}


@pytest.mark.parametrize("as_messages", [False, True], ids=["strings", "messages"])
@pytest.mark.parametrize(("name", "answer", "right", "wrong"), CASES, ids=[case[0] for case in CASES])
def test_each_tells_right_from_wrong(name, answer, right, wrong, as_messages):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    texts = [{"prompt": "Well?", "completion": text} for text in (*right, *wrong)]
    if as_messages:
        texts = [{"messages": tiny.turns(*row.values())} for row in texts]
    rows = preftune.score(
        data=[row | {"gold": answer} for row in texts], reward_function=name + "=gold" * (answer is not None)
    )
    assert [row["score"] for row in rows] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("exact_match", {"answr": "a"}, "(?s)needs a value in answer or solution.*exact_match=answr"),
        ("numeric_match", {"solution": "3 or 4"}, "needs one number"),
        ("regex_match=(", {}, "pattern .* is wrong"),
        ("regex_match", {}, "has no pattern"),
        ("json_schema=lost.json", {}, "cannot use"),
        ("numerc_match", {}, "built-in ones are exact_match"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(model_of, tmp_path, name, columns, message):
    with pytest.raises(PreftuneError, match=message):
        preftune.grpo(
            model=model_of("llama"),
            data=[row | columns for row in ROWS],
            reward_function=name,
            output_dir="run",
        )
    assert not (tmp_path / "run").exists()


def test_a_pattern_is_saved_as_it_is_and_a_constant_reward_is_warned_of(train, model_of):
    rewards = ["regex_match=[a-m].*", "numeric_match"]
    rows = [row | {"answer": 987654} for row in ROWS]
    run = train("grpo", model_of("llama"), rows, reward_function=rewards, max_steps=3, max_new_tokens=3)
    assert yaml.safe_load((run.output_dir / "config.yaml").read_text())["reward_function"] == rewards
    (warning,) = [text for text in run.summary["warnings"] if "every completion" in text]
    assert warning.startswith("the reward numeric_match gave 0")


def test_a_thought_that_the_template_opens_counts_as_the_completions_own(tmp_path, monkeypatch):
    tokenizer = tiny.chat_tokenizer(tiny.CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}")
    texts = ["Maybe 42 or", "hm</think>It is 42<|im_end|>"]
    scripted = [[Generated(tokenizer.encode(text)) for text in texts]]
    monkeypatch.setattr(LocalSampler, "generate", lambda *_: scripted)
    rows = preftune.generate(
        model=tiny.save_model(tmp_path / "model", "llama", tokenizer),
        data=[{"prompt": "Well?", "answer": 42}],
        reward_function=["numeric_match", "think_format_reward"],
        num_samples=2,
        keep_all=True,
    )
    assert [row["reward"] for row in rows] == [0, 2]
