"""Check that a change leaves training bit for bit as it was: make test-same-numbers REVISION=main

The last bits depend on the CPU, so both revisions run here. The working tree also resumes the other
revision's checkpoints. Only public names are used, so that any release can be the other one.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

import preftune
from tests.support import tiny
from tests.support.reinforcement import PROMPTS, vowels
from tests.support.runs import METHODS, rewound, settings_of

ROOT = Path(__file__).parents[2]
LORA = {"use_peft": True, "lora_dropout": 0.1, "gradient_checkpointing": True}
BEST = {"load_best_model_at_end": True, "greater_is_better": True, "predict_with_generate": True}
RUNS = {
    **{method: (method, "llama", {"max_batch_tokens": 40}) for method in METHODS},
    **{f"{method}-lora": (method, "gpt2", LORA | {"logging_steps": 4}) for method in METHODS},
    **{f"{method}-t5": (method, "flan-t5", {}) for method in METHODS if method != "reward"},
    "reward-encoder": ("reward", "distilbert", {"disable_dropout": False}),
    "dpo-plain": ("dpo", "llama", {"fast_path": False, "loss_type": "ipo", "sft_weight": 0.2}),
    "dpo-best": ("dpo", "llama", BEST | {"max_new_tokens": 4}),
    "dpo-bfloat16": ("dpo", "llama", {"bf16": True, "ref_model": "../models/mistral"}),
    "ppo-reference": ("ppo", "llama", {"ref_model": "../models/mistral", "reward_model": "../models/bert"}),
    "grpo-rloo": ("grpo", "llama", {"rloo": True, "judge": "../models/gpt2", "judge_template": "{a}|{b}"}),
}
TRAINERS = {"PPOTrainer": {"adaptive_kl_target": 0.1, "horizon": 4}, "GRPOTrainer": {"num_generations": 3}}
NOT_COMPARED = {
    "seconds",
    "train_seconds",
    "log_sizes",
    "options",
    "versions",
    "verdict",
    "warnings",
    "outcome",
    "data_warnings",
}


def train(name):
    if name in RUNS:
        method, family, options = RUNS[name]
        settings = settings_of(method, model=f"../models/{family}", save_steps=2, **options)
        getattr(preftune, method)(**settings, output_dir=name, resume=True, use_cpu=True)
        return
    options = {"max_new_tokens": 5, "learning_rate": 2e-3, "save_steps": 2, **TRAINERS[name]}
    kind = getattr(preftune, name)
    with kind("../models/llama", output_dir=name, resume=True, use_cpu=True, **options) as trainer:
        while trainer.steps_taken < 6:
            completions = trainer.generate(PROMPTS)
            trainer.step(PROMPTS, completions, vowels(completions))
        trainer.save()


def contents(folder):
    """Losses, gradient norms, samples, weights, optimizer state and every stored key, without times."""

    def compared(part):
        return {key: part[key] for key in part.keys() - NOT_COMPARED if not key.endswith("interval")}

    def parse(text):
        return json.loads(text, object_hook=compared)

    found = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.suffix == ".safetensors":
            for key, tensor in load_file(path).items():
                found[f"{name}: {key}"] = hashlib.sha256(tensor.double().numpy().tobytes()).hexdigest()
        elif path.name in ("metrics.jsonl", "samples.jsonl", "summary.json", "preftune.json", "state.json"):
            text = path.read_text()
            found[name] = [*map(parse, text.splitlines())] if path.suffix == ".jsonl" else parse(text)
    return found


def holds(now, before):
    """Equal, but for keys that were added to an object."""
    if isinstance(before, dict) and isinstance(now, dict):
        return all(key in now and holds(now[key], value) for key, value in before.items())
    if isinstance(before, list) and isinstance(now, list):
        return len(now) == len(before) and all(map(holds, now, before))
    return now == before


def train_with(source, folder):
    folder.mkdir(exist_ok=True)
    variables = {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}", "PREFTUNE_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "tests.support.same_numbers", "--train"]
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]


def compare(revision, folder):
    names = [*RUNS, *TRAINERS]
    if not (folder / "before").exists():
        for family in ("llama", "gpt2", "flan-t5", "distilbert", "mistral", "bert"):
            tiny.save_model(folder / "models" / family, family, outputs=1 if family == "bert" else None)
        subprocess.run(["git", "archive", "-o", folder / "source.tar", revision, "src"], cwd=ROOT, check=True)
        shutil.unpack_archive(folder / "source.tar", folder)
        train_with(folder / "src", folder / "before")
    differing = 0
    for side in ("after", "resumed"):
        shutil.rmtree(folder / side, ignore_errors=True)
        for name in names if side == "resumed" else []:
            rewound(shutil.copytree(folder / "before" / name, folder / side / name), step=2)
        train_with(ROOT / "src", folder / side)
        for name in names:
            before, now = contents(folder / "before" / name), contents(folder / side / name)
            changed = sorted(key for key in before | now if not holds(now.get(key), before.get(key)))
            differing += bool(changed)
            print(f"{name}, {side}: {f'differs in {changed[:3]}' if changed else f'{len(now)} parts equal'}")
    print(f"{differing} of {2 * len(names)} runs differ from {revision}")
    return differing


if __name__ == "__main__":
    if sys.argv[1] == "--train":
        for name in (*RUNS, *TRAINERS):
            train(name)
    else:
        with tempfile.TemporaryDirectory() as scratch:  # a second argument keeps the other revision's runs
            sys.exit(bool(compare(sys.argv[1], Path(sys.argv[2] if sys.argv[2:] else scratch).absolute())))
