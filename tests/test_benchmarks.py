"""That the benchmarks run and count rightly. Nothing here depends on a time."""

import sys
from importlib import import_module

import pytest
import torch
import transformers

from benchmarks import floor, gpu, rows, run, sides
from benchmarks.jobs import JOBS
from benchmarks.sides import Failed


@pytest.mark.real
@pytest.mark.parametrize("name", ["dpo", "kto", "ppo", "orpo", "reward", "judge"])
def test_generated_rows_have_the_recorded_lengths(name):
    tokenizer, made = transformers.AutoTokenizer.from_pretrained(JOBS[name].model), run.rows_for(name, None)
    lengths = rows.recorded_lengths(name)
    if shared := lengths.pop("which_prompt", None):
        assert len({row["prompt"] for row in made}) == len(set(shared))
    for column, expected in lengths.items():
        assert [len(tokenizer.encode(row[column], add_special_tokens=False)) for row in made] == expected


def test_a_transcript_becomes_its_turns():
    pair = {
        "prompt": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:",
        "chosen": " d",
        "rejected": " e",
    }
    chat = rows.as_turns(pair)
    turns = [(turn["role"], turn["content"]) for turn in chat["prompt"] + chat["chosen"]]
    assert turns == [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]


def test_the_floor_counts_products_in_place_and_in_attention():
    query = torch.randn(1, 2, 8, 4, requires_grad=True)
    with floor.counted() as flops:
        torch.zeros(3, 5).addmm_(torch.ones(3, 7), torch.ones(7, 5))
        torch.nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
    assert flops.get_total_flops() == 2 * 3 * 7 * 5 + 6 * (2 * 2 * 8 * 8 * 4)


def test_a_row_has_the_best_times_and_the_highest_peaks():
    def runs(*pairs, used=8):
        return [{"seconds": seconds, "peak_gb": peak, "rows": used} for seconds, peak in pairs]

    sides = {"preftune": runs((12, 1), (10, 0.9)), "tuned": runs((30, 2), (35, 3)), "usual": []}
    expected = ["10.0 s, 1.00 GB", "30.0 s, 3.00 GB", "not run", "3.00×", "8.0 s, exceeded 1.25×"]
    assert run.cells(JOBS["dpo"], sides, floor=8) == expected
    with pytest.raises(Failed, match="different numbers of rows"):
        run.cells(JOBS["dpo"], sides | {"usual": runs((9, 9), used=7)}, floor=8)


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-1b", 1.24), ("llama-8b", 8.03), ("flan-t5-large", 0.75)]
)
def test_the_random_models_are_of_real_size(name, billions):
    kind, shape = gpu.MODELS[name]
    loader = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = loader.from_config(transformers.AutoConfig.for_model(kind, **shape))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.035)


def test_the_gpu_benchmark_can_be_rehearsed(monkeypatch, capsys):
    def perform(python, script, task):
        """Only the timed side gets a process of its own, since each takes seconds to start."""
        if script == "ours" and "torch_compile" in task["settings"]:
            return sides.perform(python, script, task)
        arguments = {name: value for name, value in task.items() if name not in ("action", "gpu_cap_gb")}
        return getattr(import_module(f"benchmarks.{script}"), task["action"])(**arguments, folder="run") | {
            "peak_gb": 0
        }

    monkeypatch.setattr(gpu, "perform", perform)
    monkeypatch.setattr(sys, "argv", ["gpu", "qlora", "--rehearse", "--repeats=1", "--peer_env=nowhere"])
    with pytest.raises(SystemExit) as ended:
        gpu.main()
    assert (ended.value.code, capsys.readouterr().out.count("pairs/s")) == (False, 2)
