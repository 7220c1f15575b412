import asyncio
import math
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

import preftune
from preftune import PreftuneError
from tests.support import oracle, tiny
from tests.support.processes import exit_code_of
from tests.support.reinforcement import PROMPTS, ROWS, vowels


@pytest.fixture
def generate(model_of):
    return partial(preftune.generate, model=model_of("llama"), data=ROWS, max_new_tokens=5)


def test_a_function_written_for_trl_gets_what_it_expects(train, model_of):
    calls = []

    def reward(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **rest):
        calls.append((prompts, completions, answer, trainer_state.global_step, trainer_state.max_steps, rest))
        log_metric("tokens", len(completion_ids[0]))
        log_extra("gold", answer)
        prompts[0].append("a change that must stay here")
        return [float(len(turns[0]["content"])) for turns in completions]

    rows = [{"prompt": tiny.turns("Hi"), "answer": 7, "Level": "easy"}]
    model = model_of("llama", tokenizer=tiny.chat_tokenizer())
    run = train("grpo", model, rows, reward_funcs=[reward], num_generations=2, max_steps=2, max_new_tokens=3)
    prompts, completions, *others = calls[1]
    assert prompts[1] == tiny.turns("Hi")
    assert [[turn["role"] for turn in turns] for turns in completions] == [["assistant"]] * 2
    assert others == [[7, 7], 1, 2, {"Level": ["easy"] * 2}]
    assert oracle.metrics(run)[0]["custom/tokens"] == 3
    assert tiny.read_rows(run.output_dir / "samples.jsonl")[0]["custom"] == {"gold": 7}


def test_async_functions_wait_side_by_side_on_one_loop_even_within_another(generate):
    arrived, loops = asyncio.Event(), set()

    async def waits(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(arrived.wait(), 20)
        return [1] * len(completions)

    async def arrives(completions):
        arrived.set()
        return [2] * len(completions)

    async def notebook():
        return generate(reward_function=[waits, arrives])

    assert generate(reward_function=[waits, arrives]) == asyncio.run(notebook())
    assert len(loops) == 1


def test_weights_none_and_the_penalty(generate):
    def sometimes(prompts):
        return [None if prompt == "Hi" else 10 for prompt in prompts]

    rows = generate(reward_function=[vowels, sometimes], reward_weights=[2, -0.5], missing_eos_penalty=0.25)
    for row in rows:
        own, other = vowels([row["completion"]])[0], None if row["prompt"] == "Hi" else 10
        assert row["rewards"] == {"vowels": own, "sometimes": other}
        assert row["reward"] == 2 * own - 0.5 * (other or 0) - 0.25 * (not row["finished"])


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, lambda values: list(torch.tensor(values)), tuple])
def test_arrays_and_tensors_are_numbers(generate, wrap):
    rows = generate(reward_function=lambda prompts: wrap([0.5 * len(prompt) for prompt in prompts]))
    assert [row["reward"] for row in rows] == [0.5 * len(prompt) for prompt in PROMPTS]


def third_row(value):
    def faulty(prompts):
        return [value() if prompt == "Hi" else 1.0 for prompt in prompts]

    return faulty


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (third_row(lambda: math.nan), "function faulty returned NaN for data, row 3 "),
        (third_row(lambda: math.inf), "function faulty returned Infinity for data, row 3 "),
        (third_row(lambda: "1"), 'function faulty returned "1" for data, row 3 '),
        (third_row(lambda: None), "faulty returned None for data, row 3 "),
        (
            third_row(lambda: 1 / 0),
            r"(?s)faulty failed on data, row 3 .*ZeroDivisionError.*test_functions.py",
        ),
        (lambda prompts: [1], "lambda returned 1 value for 5 completions"),
        (lambda prompts: 1, "lambda returned 1 for 5 completions"),
        (lambda prompts: [1][len(prompts) - 1 :][0], "failed on .*IndexError"),
        (lambda completion: [1], "needs completion, but gets prompts.*\nDid you mean completions"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(generate, function, message):
    with pytest.raises(PreftuneError, match=message):
        generate(reward_function=function)


def test_a_failure_keeps_the_weights_and_the_run_goes_on_from_them(train, model_of, capsys):
    def tires(completions, trainer_state):
        return vowels(completions) if trainer_state.global_step < 2 else 1 / 0

    settings = {"max_new_tokens": 4, "learning_rate": 1e-2}
    with pytest.raises(PreftuneError, match=r"Stopped before step 3\. .* run/checkpoints/step-2"):
        train("ppo", model_of("llama"), reward_function=tires, max_steps=5, output_dir="run", **settings)
    whole = train("ppo", model_of("llama"), reward_function=vowels, max_steps=2, **settings)
    assert torch.equal(oracle.load("run/checkpoints/step-2")[0].lm_head.weight, whole.model.lm_head.weight)
    train("ppo", "run/checkpoints/step-2", reward_function=vowels, max_steps=1, **settings)
    assert "continuing the value head" in capsys.readouterr().err


def test_a_failure_in_the_last_evaluation_keeps_the_model(train, model_of):
    def tires(completions, trainer_state):
        return vowels(completions) if trainer_state.global_step < 1 else None

    with pytest.raises(PreftuneError, match=r"after the last step\. .* run/checkpoints/step-1"):
        train(
            "ppo", model_of("gpt2"), eval_data=ROWS, reward_function=tires, max_new_tokens=3, output_dir="run"
        )


def test_a_failure_at_the_start_leaves_the_folder_free(train, model_of):
    settings = {"eval_data": ROWS[:1], "max_new_tokens": 3, "output_dir": "run"}
    with pytest.raises(PreftuneError, match="row 3"):
        train("ppo", model_of("gpt2"), reward_function=third_row(lambda: 1 / 0), **settings)
    assert train("ppo", model_of("gpt2"), reward_function=vowels, **settings).summary["steps"] == 1


def test_functions_see_tags_but_no_end_or_pad_token(model_of):
    model, tokenizer = oracle.load(model_of("llama", tokenizer=tiny.byte_tokenizer(extra=("<think>",))))
    think, pad, end = tokenizer.convert_tokens_to_ids(["<think>", "<pad>", "</s>"])
    bias = torch.full([len(tokenizer)], -1e4).index_put((torch.tensor([think, pad, end]),), torch.zeros(3))
    model.lm_head.register_forward_hook(lambda _, __, logits: 0 * logits + bias)
    seen = []

    def reward(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    preftune.generate(model=model, data=ROWS, num_samples=8, reward_function=reward)
    assert all((text, ids) == ("<think>" * len(ids), [think] * len(ids)) for text, ids in seen)
    assert {0, 1, 2} <= {len(ids) for _, ids in seen}


def test_functions_come_from_files_and_modules(generate, tmp_path):
    (tmp_path / "neighbour_of_rewards.py").write_text("def three(prompts): return [3] * len(prompts)")
    (tmp_path / "math.py").write_text(
        "import math\nfrom neighbour_of_rewards import three\nruns = []\n"
        "def first(prompts): runs.append(1); return [math.sqrt(4)] * len(prompts)\n"
        "def second(prompts): return [len(runs)] * len(prompts)\n"
    )
    names = ["math.py:first", "math.py:second", "neighbour_of_rewards:three", "math.py:three"]
    assert generate(reward_function=names)[0]["rewards"] == {
        "first": 2,
        "second": 1,
        "three": 3,
        "three#2": 3,
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rewards.py", "file.py:name"),
        ("missing.py:f", "missing.py does not exist"),
        ("no_such_module:f", "cannot import no_such_module"),
        ("rewards.py:lenght", "no function lenght.\nDid you mean length"),
        ("broken.py:f", "cannot import broken.py: SyntaxError"),
    ],
)
def test_a_wrong_name_is_explained(generate, tmp_path, name, message):
    (tmp_path / "rewards.py").write_text("def length(completions): ...")
    (tmp_path / "broken.py").write_text("def f(:")
    with pytest.raises(PreftuneError, match=message):
        generate(reward_function=name)


def exits(completions, trainer_state):
    return sys.exit() if trainer_state.global_step else [0.0] * len(completions)


async def exits_later(completions, trainer_state):
    return exits(completions, trainer_state)


@pytest.mark.parametrize("function", [exits, exits_later])
def test_a_function_that_exits_is_an_error_with_a_checkpoint(train, model_of, function):
    with pytest.raises(PreftuneError, match=r"(?s)exits.* SystemExit.*checkpoints.step-1.*test_functions.py"):
        train("grpo", model_of("llama"), ROWS, reward_function=function, max_steps=3, max_new_tokens=2)


def test_a_function_that_hangs_is_given_up_after_its_timeout(generate):
    released = threading.Event()

    def hangs(completions):
        released.wait()

    with pytest.raises(PreftuneError, match=r"hangs took over 0\.01 s"):
        generate(reward_function=hangs, reward_timeout=0.01)
    released.set()
    assert generate(reward_function=vowels, reward_timeout=600) == generate(reward_function=vowels)


def signalled_in_a_reward(model, number):
    def never_returns(completions):
        while True:
            with suppress(BaseException):
                signal.raise_signal(number)
                time.sleep(0.2)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    preftune.grpo(model=model, data=ROWS, reward_function=never_returns, max_new_tokens=2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.xdist_group("processes")
def test_repeated_signals_end_a_run_whose_reward_hangs(model_of, number):
    assert exit_code_of(signalled_in_a_reward, model_of("llama"), number) == -number
