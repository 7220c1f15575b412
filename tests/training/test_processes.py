"""Two real processes against one. Each engine is launched once, for all of its runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch

import preftune
from tests.support import manual, oracle, tiny, worker
from tests.support.processes import on_two_ranks
from tests.support.reinforcement import ROWS
from tests.support.runs import METHODS, ONLINE, assert_identical, rewound, settings_of, weights_of

pytestmark = pytest.mark.xdist_group("processes")

ROOT = Path(__file__).parents[2]
AUTO = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    **dict.fromkeys(
        (
            "gradient_accumulation_steps",
            "gradient_clipping",
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
        ),
        "auto",
    ),
}
SIZES = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
)
ENGINES = {
    "ddp": {},
    "fsdp": {"fsdp": True},
    **{
        f"zero-{stage}": {"deepspeed": AUTO | {"zero_optimization": {"stage": stage, **SIZES}}}
        for stage in (2, 3)
    },
}
FAMILIES = dict(
    zip(METHODS, ["bart", "distilbert", "flan-t5", "llama", "t5", "gpt2", "gpt2", "flan-t5"], strict=True)
)
VARIANTS = {
    "lora": ("dpo", "qwen2", {"use_peft": True, "gradient_checkpointing": True}),
    "plain": ("reward", "bloom", {}),
    "padded": ("sft", "lfm2", {}),
    "experts": ("sft", "qwen3_moe", {"router_aux_loss_coef": 0.5}),
    "capped": ("sft", "gemma2", {"max_batch_tokens": 1}),
    "best": (
        "dpo",
        "gpt2",
        {
            "load_best_model_at_end": True,
            "greater_is_better": True,
            "predict_with_generate": True,
            "max_new_tokens": 4,
        },
    ),
    "manual": ("dpo", "llama", {"loss_function": "losses.py:ld_dpo"}),
    "early": ("ppo", "llama", {"target_kl": 1e-6, "num_ppo_epochs": 3, "value_learning_rate": 0.02}),
    "idle": ("grpo", "llama", {"beta": 0, "loss_type": "grpo", "reward_function": "regex_match=a"}),
}
CASES = {method: (method, FAMILIES[method], {}) for method in METHODS} | VARIANTS
RESUMED = ("kto", "ppo", "lora")
TOY = {
    "data": ROWS,
    "reward_function": "tests.support.reinforcement:vowels",
    "max_new_tokens": 6,
    "learning_rate": 1e-2,
    "max_steps": 12,
}


def variables_for(folder):
    return {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "OMP_NUM_THREADS": "1",
        "PREFTUNE_CACHE": str(folder / "cache"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # for ninja
    }


def launch(
    folder, *arguments, gpu=False, launcher=("torch.distributed.run", "--standalone", "--nproc_per_node=2")
):
    environment = os.environ | variables_for(folder) | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, "-m", *launcher, "-m", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900, check=False
    )


def options_of(case, model_of):
    method, family, others = CASES[case]
    # Adam would turn the rounding in a gradient that is really zero into a whole step.
    common = {
        # Shards are cast from the type that the weights are stored in.
        "model": model_of(family, dtype=torch.bfloat16) if method in ("sft", "ppo") else model_of(family),
        "max_steps": 5,
        "save_steps": 2 if case in RESUMED else 4,
        "max_batch_tokens": 40,
        "adam_epsilon": 1e-4,
        "dtype": "float32",
    }
    return method, settings_of(method, **common | others)


@pytest.fixture(scope="module")
def alone(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(folder / "cache"))
        patch.chdir(folder)
        manual.write_files((ROOT / "docs/extending.md").read_text(encoding="utf-8"))
        for case in CASES:
            method, options = options_of(case, model_of)
            getattr(preftune, method)(
                **options, output_dir=folder / case, use_cpu=not torch.cuda.is_available()
            )
    return folder


@pytest.fixture(
    scope="module",
    params=[*ENGINES, *(pytest.param(f"{name} on GPUs", marks=pytest.mark.gpu) for name in ENGINES)],
)
def together(request, model_of, alone, tmp_path_factory):
    """The engine, the folder of its runs, and what each process saw."""
    (name, _, gpu), folder = request.param.partition(" "), tmp_path_factory.mktemp("together")
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    runs = {case: options_of(case, model_of) for case in CASES}
    for case in RESUMED:
        method, options = runs[case]
        runs[f"{case}-taken-over"] = (
            method,
            options | {"copy_of": str(alone / case), "resume": True, "use_cpu": not gpu},
        )
        runs[f"{case}-resumed"] = method, options | {"copy_of": case, "resume": True}
    for method in ONLINE if name == "ddp" else ():
        runs[f"{method}-toy"] = (
            method,
            TOY | {"model": model_of("llama"), "data": ROWS * (3 if method == "ppo" else 1)},
        )
    runs["bf16"] = "dpo", runs["lora"][1] | {"dtype": "bfloat16"}
    runs["failing"] = (
        "ppo",
        runs["ppo"][1] | {"reward_function": "tests.support.worker:fails_in_the_second_process"},
    )
    runs["failing-loss"] = (
        "sft",
        runs["sft"][1]
        | {
            "loss_function": "tests.support.worker:loss_that_fails_in_the_second_process",
            "eval_data": None,
            "eval_steps": None,
        },
    )
    runs["stopped"] = "reward", runs["reward"][1] | {"callbacks": "tests.support.worker:stop_at_step_2"}
    runs["diverging"] = "sft", runs["sft"][1] | {"learning_rate": 1e30, "eval_data": None, "eval_steps": None}
    runs["dry"] = "dpo", runs["dpo"][1] | {"dry_run": True}
    runs = {case: (method, own | ENGINES[name]) for case, (method, own) in runs.items()}
    if name == "zero-2":
        runs["zero-1"] = "dpo", runs["dpo"][1] | {"deepspeed": {"zero_optimization": {"stage": 1}}}
    (folder / "runs.json").write_text(json.dumps(runs))
    shutil.copy(alone / "losses.py", folder)
    if gpu:
        result = launch(folder, "tests.support.worker", gpu=True)
        assert result.returncode == 0, result.stderr[-6000:]
    else:
        assert on_two_ranks(worker.main, folder, **variables_for(folder)) == [0, 0]
    return name, folder, [json.loads((folder / f"results-{rank}.json").read_text()) for rank in (0, 1)]


def assert_close(folder, expected):
    lines, theirs = (tiny.read_rows(own / "metrics.jsonl") for own in (folder, expected))
    assert len(lines) == 5
    for line, other in zip(lines, theirs, strict=True):
        for name in other.keys() & {
            "step",
            "loss",
            "grad_norm",
            "eval_loss",
            "reward",
            "eval_reward",
            "kl_coef",
            "eval_chrf",
            "margin",
            "aux_loss",
        }:
            assert line[name] == pytest.approx(other[name], rel=1e-4, abs=1e-6), name
    torch.testing.assert_close(weights_of(folder), weights_of(expected), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_numbers_of_one(together, alone, case):
    engine, folder, _ = together
    assert_close(folder / case, alone / case)
    summary, expected = (json.loads((own / case / "summary.json").read_text()) for own in (folder, alone))
    assert (summary["processes"], summary["engine"], summary["fast_path"]) == (
        2,
        engine,
        case not in ("plain", "padded"),
    )
    assert (summary["train_tokens"], summary["kept_step"]) == (
        expected["train_tokens"],
        expected["kept_step"],
    )


def test_what_should_be_sharded_is(together, alone):
    engine, folder, seen = together
    if engine == "zero-2":  # stage 1 differs too little to be launched for itself
        assert_close(folder / "zero-1", alone / "dpo")
    for own in (process[case] for process in seen for case in ("dpo", "ppo")):
        assert own["weights"] == pytest.approx(0.5 if engine in ("fsdp", "zero-3") else 1, abs=0.02)
        assert own["moments"] == pytest.approx(1 if engine == "ddp" else 0.5, abs=0.02)


@pytest.mark.parametrize("case", RESUMED)
def test_checkpoints_go_between_one_process_and_two(together, alone, model_of, case, tmp_path):
    _, folder, _ = together
    assert_identical(folder / f"{case}-resumed", folder / case)
    assert_close(folder / f"{case}-taken-over", alone / case)
    method, options = options_of(case, model_of)
    back = rewound((folder / f"{case}-resumed").rename(tmp_path / "back"), step=4)
    getattr(preftune, method)(**options, output_dir=back, resume=True, fsdp=False, deepspeed="none")
    assert_close(back, alone / case)


@pytest.mark.parametrize("method", ONLINE)
def test_the_toy_reward_is_learnt(together, method):
    if together[0] != "ddp":
        pytest.skip("the other engines give the same numbers, which is tested above")
    rewards = [line["reward"] for line in tiny.read_rows(together[1] / f"{method}-toy/metrics.jsonl")]
    assert fmean(rewards[-3:]) > 2 * fmean(rewards[:2])


def test_half_precision_base_weights_train_and_the_model_is_an_ordinary_folder(together, alone):
    losses, exact = (
        [line["loss"] for line in tiny.read_rows(own / "metrics.jsonl")]
        for own in (together[1] / "bf16", alone / "lora")
    )
    assert losses == pytest.approx(exact, abs=0.05)
    assert oracle.load(together[1] / "dpo")[0].lm_head.weight.isfinite().all()


def test_a_failure_in_one_process_ends_both_with_its_message(together):
    for process in together[2]:
        assert "no luck" in process["failing"]["error"]
        assert "no luck" in process["failing-loss"]["error"]
        assert "is not finite" in process["diverging"]["error"]
        assert "error" not in process["dry"]
    assert not (together[1] / "dry").exists()


def test_a_callback_stops_both_processes(together):
    summary = json.loads((together[1] / "stopped/summary.json").read_text())
    assert (summary["steps"], [process["stopped"].get("error") for process in together[2]]) == (
        2,
        [None, None],
    )


def test_two_processes_speak_once_and_count_into_the_batch(model_of, tmp_path):
    data = tiny.write_rows(tmp_path / "d.jsonl", tiny.PAIRS)
    arguments = ["dpo", "--model", model_of("gpt2"), "--data", data, "--per_device_train_batch_size=2"]
    assert on_two_ranks(worker.command, tmp_path, arguments, **variables_for(tmp_path)) == [0, 0]
    out, err = ((tmp_path / name).read_text() for name in ("out", "err"))
    assert (out.count("Saved to"), err.count("read 5 rows")) == (1, 1)
    (run,) = (tmp_path / "runs").iterdir()
    assert "\nbatch_size: 4\n" in (run / "config.yaml").read_text()


def test_accelerate_launch_is_obeyed(model_of, tmp_path):
    """It starts its processes through torchrun."""
    data = tiny.write_rows(tmp_path / "d.jsonl", tiny.PAIRS)
    launcher = [
        "accelerate.commands.launch",
        "--use_fsdp",
        "--num_processes=2",
        "--mixed_precision=bf16",
        "--rdzv_backend=c10d",
        "--main_process_ip=127.0.0.1",
        "--main_process_port=0",
    ]
    result = launch(
        tmp_path,
        "preftune",
        "sft",
        "--model",
        model_of("gpt2"),
        "--data",
        data,
        "--output_dir",
        "run",
        launcher=launcher,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["engine"], summary["processes"], summary["dtype"]) == ("fsdp", 2, "bfloat16")
