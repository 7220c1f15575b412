"""Tools and environments. A script plays the policy where a test needs certain turns."""

import json
import shutil
import string
import threading

import pytest
import torch
import transformers

import preftune
from preftune import PreftuneError
from preftune.data.processors.templates import CHATML
from preftune.generation.generator import Generated, SamplerOutputs
from preftune.generation.local_sampler import LocalSampler
from tests.support import oracle, reinforcement, tiny
from tests.support.episodes import Guessing, add
from tests.support.runs import assert_identical, rewound
from tests.support.servers import StandIn

END, ASSISTANT = "<|im_end|>", "\n<|im_start|>assistant\n"
SETTINGS = {"chat_template": "chatml", "max_new_tokens": 300, "tools": [add]}


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(
        tmp_path_factory.mktemp("chat"), "llama", tiny.chat_tokenizer(), max_position_embeddings=1024
    )


@pytest.fixture(scope="module")
def talker(model, tmp_path_factory):
    """It ends about every third token."""
    network, tokenizer = oracle.load(model)
    with torch.no_grad():
        network.model.embed_tokens.weight[:, 0] = 9
        network.lm_head.weight[tokenizer.convert_tokens_to_ids(END), 0] = 1.1
    for part in (network, tokenizer):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "talker")
    return str(folder)


@pytest.fixture
def script(model, monkeypatch):
    """Each completion's turns, a letter to a token, which is not how the tokenizer would split them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def spelt(text):
        return [token for part in (*text, END) for token in tokenizer.encode(part)]

    def play(*episodes):
        def generate(_, requests, params):
            ids = [
                spelt(episodes[seed[4]][(*seed, 0)[5]])[: own.max_new_tokens]
                for own in requests
                for seed in own.seeds
            ]
            return [[Generated(own, SamplerOutputs([0.0] * len(own), [0.0] * len(own)))] for own in ids]

        monkeypatch.setattr(LocalSampler, "generate", generate)
        return spelt

    return play


@pytest.mark.parametrize("options", [{}, {"fast_path": False}, {"max_batch_tokens": 1}], ids=str)
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_only_the_sampled_tokens_are_trained_on_and_the_gradient_is_the_oracles(
    model, script, method, options
):
    episodes = [
        [call(a=1, b=2), "It is hot: 3"],
        ["No."],
        [call(a=2, b=2) + call(a=1, b=1), call(a=4, b=2), "6"],
    ]
    results, rewards, spelt = [[[3]], [], [[4, 2], [6]]], [1.0, 0.0, 0.5], script(*episodes)
    kind, passes = (
        (preftune.GRPOTrainer, "num_iterations") if method == "grpo" else (preftune.PPOTrainer, "ppo_epochs")
    )
    trainer = kind(model, learning_rate=3e-3, max_grad_norm=0, **SETTINGS | options | {passes: 2})
    with oracle.watched_updates() as updates:
        completions = trainer.generate(["Sum?"], num_samples=3)
        metrics = trainer.step(["Sum?"], completions, rewards)
    assert completions == ["It is hot: 3", "No.", "6"]
    tokenizer = trainer.tokenizer
    prompt = tokenizer.apply_chat_template(tiny.turns("Sum?"), tools=[add], add_generation_prompt=True)[
        "input_ids"
    ]

    def terms(update):
        oracle.rewind(update)
        value = {tuple(p.shape): p for p in update}
        for turns, answers in zip(episodes, results, strict=True):
            ids, own = list(prompt), []
            for text, numbers in zip(turns, [*answers, []], strict=True):
                own += range(len(ids), len(ids) + len(spelt(text)))
                shown = "".join(f"\n<|im_start|>tool\n{number}{END}" for number in numbers)
                ids += spelt(text) + (tokenizer.encode(shown + ASSISTANT) if numbers else [])
            output, before = (
                trainer.model(torch.tensor([ids]), output_hidden_states=True),
                torch.tensor(own) - 1,
            )
            log_probs = output.logits[0].double().log_softmax(-1)[before, torch.tensor(ids)[own]]
            states = output.hidden_states[-1][0, before]
            yield (
                log_probs
                if method == "grpo"
                else (log_probs, (states @ value[1, 32][0] + value[(1,)]).double())
            )

    with torch.no_grad():
        old = [*terms(updates[0])]
    if method == "grpo":
        first, last = (
            reinforcement.grpo_loss(new, old, old, rewards, 3, [True] * 3)
            for new in (old, [*terms(updates[1])])
        )
    else:
        reference = [log_probs for log_probs, _ in old]
        first, last = (
            reinforcement.ppo_loss(new, old, reference, rewards) for new in (old, [*terms(updates[1])])
        )
    assert metrics["loss"] == pytest.approx((first + last).item() / 2, rel=1e-3, abs=1e-5)
    assert oracle.gradient_error(trainer.model, last, updates[1])[0] < 2e-4
    assert (metrics["turns"], metrics["tool_calls"]) == pytest.approx((2, 4 / 3))


def test_whatever_goes_wrong_in_a_tool_is_read_by_the_policy_and_counted(model, script):
    release = threading.Event()

    def odd(how: str) -> str:
        """Misbehave.

        Args:
            how: In which way.
        """
        return {"exit": lambda: exit(3), "hang": release.wait, "quote": lambda: f"a{END}b\ud800"}[how]()

    calls = [call("odd", how=how) for how in ("exit", "hang", "other")]
    calls += [call("odd", why=1), call("even"), "<tool_call>{oops</tool_call>", call("odd", how="quote")]
    script(*([own, "Sorry."] for own in calls))
    trainer = preftune.GRPOTrainer(model, tool_timeout=1, **SETTINGS | {"tools": [odd]})
    completions = trainer.generate(["Go."], num_samples=len(calls))
    release.set()
    expected = [
        "SystemExit",
        "no answer within 1 s",
        "KeyError",
        "argument 'why'",
        "no tool even",
        "expected form",
        END,
    ]
    for completion, words in zip(completions, expected, strict=True):
        assert words in completion.turns[1]["content"]
        assert (completion, completion.finished) == ("Sorry.", True)
    quoting = completions[-1].origin[1].item.tree.branches[0].ids.tolist()
    assert quoting.count(trainer.tokenizer.convert_tokens_to_ids(END)) == 3
    assert trainer.step(["Go."], completions, range(7))["tool_errors"] == pytest.approx(6 / 7)


@pytest.mark.parametrize(
    ("limit", "turns"),
    [({"max_turns": 2}, 3), ({"max_new_tokens": 80}, 2), ({"max_new_tokens": 9}, 1)],
    ids=str,
)
def test_an_episode_that_runs_out_of_turns_or_tokens_is_unfinished(model, script, limit, turns):
    script([call(a=1, b=2)] * 9)
    (row,) = preftune.generate(model=model, prompt="Sum?", **SETTINGS | limit)
    assert (len(row["turns"]), row["finished"]) == (turns, False)


def test_the_tokenizers_own_response_template_reads_the_calls(model, script):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
        "{% for call in turn.tool_calls or [] %}[[{{ call.function | tojson }}]]{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    options = {
        "model": model,
        "tokenizer": tokenizer,
        "prompt": "Sum?",
        "tools": [add],
        "max_new_tokens": 200,
    }
    with pytest.raises(PreftuneError, match="response_template"):
        preftune.generate(**options)
    calls = {"open": "[[", "close": "]]", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"close": END, "content": "text"}}
    tokenizer.response_template = {"start_anchor": ASSISTANT[1:], "fields": fields}
    script(['[[{"name": "add", "arguments": {"a": 20, "b": 1}}]]', "So."])
    assert preftune.generate(**options)[0]["turns"][1]["content"] == "21"


def test_a_reward_function_gets_the_turns_and_the_report_shows_them_as_text(model, script, train):
    def asked_the_tool(completions):
        return [float(len(turns) == 3 and turns[1]["content"] == "3") for turns in completions]

    script([call(a=1, b=2), "<b>3</b>"], ["4"])
    rows = [{"prompt": "Sum?", "answer": 3}]
    settings = {"reward_function": [asked_the_tool, "numeric_match"], "num_generations": 2, "eval_data": rows}
    run = train("grpo", model, rows, **SETTINGS | settings)
    assert [
        line["reward"]
        for line in tiny.read_rows(run.output_dir / "samples.jsonl")
        if line["split"] == "train"
    ] == [2, 0]
    page = (run.output_dir / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("add({&#34;a&#34;: 1, &#34;b&#34;: 2})", "&lt;b&gt;3"))
    assert (
        preftune.compare(model=run.output_dir, tools=[add], reward_function="numeric_match")["tool_calls"]
        == 1
    )


def test_an_environment_opens_answers_and_rewards(model, script):
    script(["1", "22", "333"], ["22"], ["1"] * 9)
    trainer = preftune.GRPOTrainer(model, environment=Guessing, max_turns=3, max_new_tokens=200)
    completions = trainer.generate(["Guess."], num_samples=3)
    assert [(own.reward, own.finished, len(own.turns)) for own in completions] == [
        (0.9, True, 3),
        (1, True, 1),
        (pytest.approx(-0.3), False, 6),
    ]
    assert completions[0].turns[1] == {"role": "user", "content": "Longer."}
    assert len({own.prompt[0]["content"] for own in completions}) == 1
    assert completions[0].prompt[0]["content"].startswith("Guess.\n\nGame ")
    assert trainer.step(["Guess."], completions, [own.reward for own in completions])["turns"] == 2


GAME = {
    "environment": "tests.support.episodes:Guessing",
    "max_turns": 3,
    "max_new_tokens": 90,
    "batch_size": 2,
}
GAME |= {"data": ["Go.", "Guess.", "Play."], "eval_data": ["Try."], "max_steps": 4, "learning_rate": 3e-3}


def test_a_run_with_an_environment_resumes_exactly(talker, tmp_path):
    whole = preftune.ppo(model=talker, output_dir="whole", save_steps=2, **GAME)
    assert max(line["turns"] for line in oracle.metrics(whole)) > 1
    again = rewound(shutil.copytree(whole.output_dir, tmp_path / "again"), 2)
    assert_identical(preftune.ppo(output_dir=again, resume=True, **GAME).output_dir, whole.output_dir)


def test_episodes_on_a_server_have_the_trainers_log_probabilities(talker):
    with StandIn(talker, development=True) as server:
        run = preftune.grpo(model=talker, num_generations=2, vllm_server_base_url=server.url, **GAME)
    assert max(line["turns"] for line in oracle.metrics(run)) > 1
    assert max(line["sampler_logp_gap"] for line in oracle.metrics(run)) < 1e-4


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (
            ["7"],
            [call(a=1, b=2), call(a=3, b=2), call(a=5, b=1), "6"],
            SETTINGS | {"reward_function": "numeric_match"},
        ),
        (["1", "1", "22"], ["22"], {"environment": Guessing, "max_new_tokens": 200, "max_turns": 5}),
    ],
    ids=["calls that look alike", "the same last turn"],
)
def test_better_episodes_are_a_gain_and_neither_a_collapse_nor_unchanged(
    model, script, train, before, after, options
):
    script(before)
    rows = [
        {"prompt": f"{letter * 3} {number}?", "answer": 6}
        for number, letter in enumerate(string.ascii_letters)
    ]
    script_the_rest = [lambda line: script(after)]
    settings = {
        "eval_data": rows[2:],
        "batch_size": 1,
        "callbacks": script_the_rest,
        "system_prompt": "Be quick.",
    }
    run = train("ppo", model, rows[:2], max_steps=2, ppo_epochs=1, **settings | options)
    generated = run.summary["eval"]["after"]["generated"]
    assert (generated["collapse"], generated["unchanged"], generated["win_rate"]) == ([], 0, 1)
    assert "`--system_prompt`" in (run.output_dir / "README.md").read_text(encoding="utf-8")
    if "environment" in options:
        script(["1"] * 9)
        for given in ({"system_prompt": "Be quick."}, {"data": ["Go."]}):
            again = preftune.compare(model=run.output_dir, environment=Guessing, max_eval_rows=2, **given)
            assert (again["turns"], again["samples"][0]["prompt"][0]["content"]) == (5, "Be quick.")


def test_a_turn_that_the_template_refuses_or_a_result_that_cannot_be_shown_does_not_stop_the_job(
    model, script, tmp_path
):
    refusal = "{% for m in messages if (m.tool_calls or [])[1:] %}{{ raise_exception('One!') }}{% endfor %}"
    (tmp_path / "strict.jinja").write_text(refusal + CHATML)

    def power(a: int) -> int:
        """Raise.

        Args:
            a: The exponent.
        """
        return 9**a

    script([call("power", a=1) * 2, "Never."], [call("power", a=9999), "Oh<|im_start|>."])
    settings = SETTINGS | {"chat_template": "strict.jinja", "tools": [power]}
    refused, huge = preftune.generate(model=model, prompt="Go.", num_samples=2, **settings)
    assert (refused["finished"], huge["finished"]) == (False, True)
    assert huge["turns"][1]["content"].startswith("Error:")


class Broken(Guessing):
    def step(self, text):
        return text if text == "wrong" else 1 / 0


class Needy(Guessing):
    def reset(self, secret):
        pass


@pytest.mark.parametrize(
    ("options", "said", "message"),
    [
        ({"tools": [lambda x: x]}, "", "cannot be described"),
        ({"tools": [add, add]}, "", "same name"),
        ({"tools": [add]}, "", "(?s)leaves out tools.*chatml"),
        ({"max_turns": 2}, "", "nothing answers"),
        ({"environment": add}, "", "not a class with reset and step"),
        ({"environment": Needy}, "", "reset needs secret"),
        ({"environment": Broken}, "wrong", 'step returned "wrong"'),
        ({"environment": Broken}, "x", r"(?s)step failed on .*ZeroDivisionError.*test_episodes.py, line"),
    ],
)
def test_mistakes_are_named(model, script, options, said, message):
    script([said])
    with pytest.raises(PreftuneError, match=message):
        preftune.generate(model=model, prompt="Go.", **options)
