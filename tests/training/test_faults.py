import errno
import itertools
import resource
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.tracking import TensorBoardTracker

from preftune import PreftuneError, errors, outputs
from preftune.data.cache import cache_folder
from preftune.data.trees import Tree
from preftune.generation.shared_decoding import SharedDecoding
from preftune.methods.dpo import DPO
from preftune.models.devices import choose_compute
from preftune.models.scoring.scorer import Scorer, retry_on_oom
from preftune.training import folder, state
from tests.support import oracle, tiny
from tests.support.runs import assert_identical, rewound
from tests.support.tiny import PAIRS


@contextmanager
def no_file_over(size):
    """The system itself refuses the write, in whichever library it is made."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("step", "size"), [(2, 200_000), (6, 100_000)], ids=["a checkpoint", "the model"])
def test_a_full_disk_leaves_the_run_resumable(run, capsys, step, size):
    run("dpo", "whole", save_steps=2)
    rewound(shutil.copytree("whole", "broken"), step)
    with (
        pytest.raises(PreftuneError, match=r"(?s)cannot write broken.*too large.*`resume=True`"),
        no_file_over(size),
    ):
        run("dpo", "broken", resume=True)
    assert not [*Path("broken").rglob(".*"), *Path("broken").glob("model*")]
    run("dpo", "broken", resume=True)
    assert_identical("broken", "whole")


def test_what_does_not_fit_on_the_runs_disk_is_kept_on_another(run, monkeypatch, tmp_path):
    def full(path):
        if "broken" in path.parts and path.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")

    run("sft", "whole")
    with monkeypatch.context() as patch, pytest.raises(PreftuneError, match="No space left") as stopped:  # noqa: PT012
        patch.setattr(outputs, "flush", full)
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        run("sft", "broken", save_steps=2)
    (rescued,) = tmp_path.glob("preftune-*/step-2")
    assert str(rescued) in str(stopped.value)
    shutil.move(rescued, "broken/checkpoints")
    run("sft", "broken", resume=True)
    assert_identical("broken", "whole")


@pytest.mark.parametrize("key", ["loss", "completion"], ids=["metrics", "samples"])
def test_a_log_that_cannot_be_written_stops_at_a_checkpoint(run, monkeypatch, key):
    def full(line):
        if line["step"] == 4 and key in line:
            raise OSError(errno.ENOSPC, "No space left on device")
        return as_line(line)

    run("ppo", "whole")
    as_line = folder.as_line
    with monkeypatch.context() as patch, pytest.raises(PreftuneError, match="checkpoints/step-4"):  # noqa: PT012
        patch.setattr(folder, "as_line", full)
        run("ppo", "broken")
    run("ppo", "broken", resume=True)
    assert_identical("broken", "whole")


@pytest.fixture
def memory_for(monkeypatch):
    """Passes of more tokens fail, as the allocator does: in training only in the backward pass."""

    def limit(tokens):
        forward, start = Scorer.forward, SharedDecoding.__init__

        def fail(*_):
            torch.empty(2**60, dtype=torch.uint8)

        def scoring(scorer, trees):
            scores = forward(scorer, trees)
            if sum(tree.num_tokens for tree in trees) > tokens:
                scores.per_token.register_hook(fail) if scores.per_token.requires_grad else fail()
            return scores

        def decoding(self, model, prompts, compute, max_new_tokens, at_once, value_head):
            if len({prompt.prefix.tobytes() for prompt in prompts[:at_once]}) > 2:
                fail()
            start(self, model, prompts, compute, max_new_tokens, at_once, value_head)

        monkeypatch.setattr(Scorer, "forward", scoring)
        monkeypatch.setattr(SharedDecoding, "__init__", decoding)

    return limit


@pytest.mark.parametrize("method", ["sft", "dpo", "ppo"])
def test_out_of_memory_halves_the_budget_and_changes_only_rounding(run, memory_for, capsys, method):
    options = {"batch_size": 5, "eval_data": None, "eval_steps": None, "save_steps": 2, "adam_epsilon": 1e-4}
    expected = run(method, "roomy", **options)
    shutil.rmtree(cache_folder("reference"), ignore_errors=True)
    memory_for(45)
    result = run(method, "tight", **options)
    assert "out of memory, so `max_batch_tokens` is now 512" in capsys.readouterr().err
    for name in ("loss", "grad_norm"):
        own, theirs = ([line[name] for line in oracle.metrics(each)] for each in (result, expected))
        assert own == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    run(method, rewound(shutil.copytree("tight", "resumed"), step=2), resume=True, **options)
    assert "out of memory" not in capsys.readouterr().err
    assert_identical("resumed", "tight")


def test_deepspeed_would_count_a_failed_attempt_so_it_gets_none(model_of):
    options = DPO(model=model_of("llama"), data=())
    scorer = Scorer(None, "policy", choose_compute(options))
    scorer.shards_gradients, scorer.cost = True, lambda *_: 1
    with pytest.raises(PreftuneError, match="Lower --max_batch_tokens from 1,024"):
        retry_on_oom(lambda: torch.empty(2**60, dtype=torch.uint8), [Tree([], ([],))], scorer)


def test_a_row_that_cannot_fit_names_the_setting_to_lower(run, memory_for):
    memory_for(26)
    with pytest.raises(PreftuneError, match=r"(?s)even with one row.*Lower `max_length`"):
        run("dpo", "run", eval_data=None, eval_steps=None, fast_path=False)


def test_a_tracker_that_fails_costs_nothing(run, monkeypatch, capsys):
    run("sft", "whole")
    monkeypatch.setattr(TensorBoardTracker, "log", lambda *_, **__: 1 / 0)
    run("sft", "tracked", report_to="tensorboard")
    assert capsys.readouterr().err.count("tensorboard failed") == 1
    assert_identical("tracked", "whole")


@pytest.mark.parametrize(
    ("options", "package"),
    [
        ({"load_in_4bit": True, "use_peft": True}, "bitsandbytes"),
        ({"optim": "adamw_8bit"}, "bitsandbytes"),
        ({"deepspeed": "any.json"}, "deepspeed"),
        ({"report_to": "mlflow"}, "mlflow"),
    ],
)
def test_a_missing_extra_gets_its_install_command(run, monkeypatch, options, package):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(PreftuneError, match=f"Run: pip install {package}$"):
        run("sft", "run", **options)


@pytest.mark.parametrize("method", ["dpo", "judge", "grpo"])
def test_a_dry_run_takes_the_longest_rows_and_leaves_nothing(run, model_of, monkeypatch, method):
    model, tokenizer = oracle.load(model_of("llama"))
    weights, forward, depths = model.lm_head.weight.clone(), Scorer.forward, []

    def watching(scorer, trees):
        if torch.is_grad_enabled():
            depths.append(max(len(tree.prefix) for tree in trees))
        return forward(scorer, trees)

    monkeypatch.setattr(Scorer, "forward", watching)
    options = {
        "model": model,
        "tokenizer": tokenizer,
        "use_peft": True,
        "batch_size": 1,
        "dry_run": True,
        "warmup_steps": 0,
    }
    forecast = run(method, "runs/dry", data=[*PAIRS, *[PAIRS[0]] * 50], max_steps=500, **options).summary[
        "dry_run"
    ]
    assert depths[1] == max(depths) > min(depths)
    assert (forecast["steps"], list(Path().iterdir())) == (500, [])
    assert forecast["peak_memory_bytes"] > forecast["checkpoint_bytes"] > 10_000
    assert torch.equal(model.lm_head.weight, weights)
    assert not hasattr(model, "peft_config")


def test_a_dry_run_forecasts_the_completions_for_the_verdict_and_scores_none(run, monkeypatch):
    def reward(completions, **_):
        raise AssertionError

    ticks = itertools.count()
    monkeypatch.setattr(
        state, "time", SimpleNamespace(perf_counter=ticks.__next__)
    )  # all work takes a second
    held_out = [PAIRS[0] | {"prompt": f"question {number}"} for number in range(48)]

    def generating(**options):
        summary = run(
            "dpo", "runs/dry", eval_data=held_out, max_new_tokens=2, dry_run=True, **options
        ).summary
        return summary["dry_run"]["seconds_by_part"]["generating"]

    assert generating(logged_samples=0) == 0
    assert generating() == 2  # before and after
    assert generating(reward_function=reward) == 2 * 48 / 16


def test_a_dry_run_prints_memory_and_time(cli, model_of, tmp_path):
    code, out, _ = cli(
        "sft",
        "--model",
        model_of("gpt2"),
        "--data",
        tiny.write_rows(tmp_path / "d.jsonl", PAIRS),
        "--dry_run",
    )
    assert (code, "peak memory on cpu" in out, "would take about" in out) == (0, True, True)
