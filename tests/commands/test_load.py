import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import preftune
from preftune import PreftuneError
from tests.support import tiny
from tests.support.tiny import PAIRS, turns

TEXTS = [" hot.", " a very old and rather cold thing.", " then more"]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("chat"), "llama", tiny.chat_tokenizer())


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_model_gives_the_scores_of_score_quietly_and_from_any_thread(model_of, capfd, family):
    folder, prompts = model_of(family, outputs=1), [row["prompt"] for row in PAIRS] * 4
    rows = preftune.score(model=folder, data=[{"prompt": p, "completion": t} for p in prompts for t in TEXTS])
    capfd.readouterr()
    model = preftune.load(folder)
    with ThreadPoolExecutor(8) as pool:
        scores = [
            score for own in pool.map(lambda prompt: model.score(prompt, TEXTS), prompts) for score in own
        ]
    assert scores == pytest.approx([row["score"] for row in rows], abs=1e-5)
    assert (model.score("Hi", []), tuple(capfd.readouterr())) == ([], ("", ""))


def test_a_judge_gives_each_completions_mean_chance(train, model_of):
    folder = train("judge", model_of("t5"), max_steps=1).output_dir
    pairs = [{"prompt": "Hi", "chosen": a, "rejected": b} for a in TEXTS for b in TEXTS if a != b]
    chances = [row["p_chosen"] for row in preftune.score(model=folder, data=pairs)]
    judge = preftune.load(folder)
    assert judge.score("Hi", TEXTS) == pytest.approx(
        [sum(chances[n : n + 2]) / 2 for n in (0, 2, 4)], abs=1e-5
    )
    with pytest.raises(PreftuneError, match="there is only one"):
        judge.score("Hi", TEXTS[:1])


def test_prompts_are_made_as_in_training(train, model_of):
    rows = [row | {"lang": "en", "text": row.pop("prompt")} for row in map(dict, PAIRS)]
    for options, prompt in (({}, rows[0]["text"]), ({"prefixes": {"en": "Say: "}}, rows[0])):
        folder = train(
            "reward", model_of("bert"), rows, prompt_template="Of {text}:", max_steps=1, **options
        ).output_dir
        expected = preftune.score(model=folder, data=rows[:1])[0]["chosen_score"]
        assert preftune.load(folder).score(prompt, [rows[0]["chosen"]]) == pytest.approx([expected], abs=1e-5)
    with pytest.raises(PreftuneError, match=r'made of the columns \["lang", "text"\]'):
        preftune.load(folder).score("Hi", TEXTS)


def test_truncation_is_said_once_or_refused(model_of, capsys):
    model = preftune.load(model_of("llama", outputs=1), max_length=16)
    for _ in range(2):
        model.score("The kettle is " * 20, TEXTS[:1])
    assert capsys.readouterr().err.count("truncated to fit 16 tokens") == 1
    with pytest.raises(PreftuneError, match="over the limit of 16 tokens"):
        preftune.load(model_of("llama", outputs=1), max_length=16, overlong="drop").score(
            "The kettle " * 20, ["a"]
        )
    with pytest.raises(PreftuneError, match="not a list"):
        model.score("Hi", "one string")


def greedy(model, **options):
    return preftune.generate(model=model, do_sample=False, max_new_tokens=6, **options)[0]["completion"]


def test_a_policy_generates_what_generate_does_and_streams_it(chat_model):
    policy, seen = preftune.load(chat_model), []
    completion = policy.generate("Hi", system_prompt="Be calm.", max_new_tokens=6, on_text=seen.append)
    messages = [{"role": "system", "content": "Be calm."}, *turns("Hi")]
    assert completion == greedy(chat_model, prompt="Hi", system_prompt="Be calm.")
    assert completion == greedy(chat_model, data=[{"prompt": messages}]) != greedy(chat_model, prompt="Hi")
    assert (len(seen), all(map(completion.startswith, seen))) == (len(completion.ids), True)
    sampled = [
        policy.generate("Hi", max_new_tokens=6, temperature=1, seed=seed) for seed in (None, None, 5, 5)
    ]
    assert (sampled[0] != sampled[1], sampled[2] == sampled[3]) == (True, True)
    with pytest.raises(PreftuneError, match="a system turn of its own"):
        greedy(chat_model, data=[{"prompt": messages}], system_prompt="Be loud.")


def test_chat_keeps_the_conversation_until_it_is_reset(chat_model, monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("Forget this\n/reset\nHi\n\nAnd then?\n/exit\nNever asked\n")
    )
    said = preftune.chat(chat_model, temperature=0, max_new_tokens=6)["model"]
    assert [turn["content"] for turn in said[::2]] == ["Hi", "And then?"]
    out = capsys.readouterr().out
    assert said[3]["content"] == greedy(chat_model, data=[{"prompt": said[:3]}])
    assert (out.count("[…]\n"), any(ord(c) < 32 and c != "\n" for c in out)) == (3, False)


def test_a_bare_baseline_is_the_runs_start(cli, train, chat_model):
    folder = train("sft", chat_model, learning_rate=1e-2, max_steps=2, output_dir="tuned").output_dir
    said = preftune.chat(folder, baseline=True, prompt="Hi", temperature=0, max_new_tokens=6)
    assert [said[side][1]["content"] for side in ("baseline", "model")] == [
        greedy(model, prompt="Hi") for model in (chat_model, folder)
    ]
    code, out, _ = cli("chat", folder, "--baseline", "--prompt", "[bold]", "--max_new_tokens", 2)
    assert (code, any("chat" in line and "tuned" in line for line in out.splitlines())) == (0, True)
    assert "names its start" in cli("chat", chat_model, "--baseline", "--prompt", "Hi")[2]
    assert (
        json.loads(cli("generate", "--model", folder, "--prompt", "Hi", "--max_new_tokens", 2)[1])["prompt"]
        == "Hi"
    )
