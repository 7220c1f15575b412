"""`demo`."""

import shlex
from collections.abc import Iterator
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from preftune.commands import COMMANDS
from preftune.config.inference import DemoOptions
from preftune.config.schema import Setting
from preftune.console import say
from preftune.outputs import require_new
from preftune.training.folder import RunFolder
from preftune.training.result import Run

_MODEL = "distilbert/distilgpt2"
_WRITING = {
    "reward_model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reward_label": "POSITIVE",
    "max_new_tokens": 16,
}
_TRAINING = {
    "learning_rate": 1e-4,
    "batch_size": 16,
    "beta": 0.2,
    "sft_weight": 0.5,  # or it drifts towards runs of line breaks
    "eval_fraction": 0.15,
    "generation_temperature": 1,  # as it is compared; greedy distilgpt2 repeats itself even untrained
}


def main(options: DemoOptions) -> Run:
    folder = RunFolder(str(options.output_dir), _MODEL, "demo").path
    pairs, comparison = folder / "pairs.jsonl", folder / "comparison.json"
    for file in (pairs, comparison):
        require_new(file, "--output_dir")
    with as_file(files("preftune") / "demo_data") as shipped:
        prompts, unseen = (_briefly(shipped / f"openings-{split}.jsonl") for split in ("train", "test"))
        about = "Sample four ways to go on with each film review, and pair the most positive with the least"
        _step(1, about, "pairs", model=_MODEL, data=prompts, **_WRITING, output=pairs)
        run = _step(
            2, "Train on those pairs", "dpo", model=_MODEL, data=pairs, **_TRAINING, output_dir=folder
        )
        about = "Compare it with the model that it was, on unseen prompts"
        _step(3, about, "compare", model=folder, baseline=_MODEL, data=unseen, **_WRITING, output=comparison)
    _step(4, "Put it all on one page", "report", runs=folder)
    return run


def _step(number: int, about: str, command: str, **settings: Any) -> Any:
    words = [
        word for name, value in settings.items() for word in (f"--{name}", str(value)) if word != "--runs"
    ]
    say(f"step {number} of 4", f"{about}.\n$ preftune {command} {shlex.join(words)}")
    result = COMMANDS[command].run(COMMANDS[command].resolve(Setting(*item) for item in settings.items()))
    return list(result) if isinstance(result, Iterator) else result


def _briefly(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
