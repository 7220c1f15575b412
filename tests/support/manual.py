"""Run a page's examples as they are written, among tiny models and files of the names that it uses."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import openpyxl

import preftune
from preftune.cli.flags import read_flags
from preftune.cli.main import main
from preftune.commands import COMMANDS
from tests.support import tiny
from tests.support.tiny import LABELLED, PAIRS

ROOT = Path(__file__).parent.parent.parent
GPT2, DISTILBERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
FLAN_T5, SENTIMENT = "google/flan-t5-small", f"{DISTILBERT}-finetuned-sst-2-english"

_PAIRS = [row | {"subset": "ab"[number % 2]} for number, row in enumerate(PAIRS)]
_PROMPTS = [{"prompt": row["prompt"], "answer": "e"} for row in PAIRS]
_REVIEWS = [{"text": f"{row['prompt']} film{end}" * 30} for row in PAIRS for end in ".!"]
_REWRITES = [
    {"lang": "en", "toxic_sentence": f"go away {number}", "neutral_sentence": f"please leave {number}"}
    for number in range(1510)
]
_THUMBS = [*LABELLED, *(row | {"label": not row["label"], "completion": " No."} for row in LABELLED)]
_RATED = [
    row | {"prompt": f"{number} {row['prompt']}", "subset": ("helpful", "harmless")[number % 2]}
    for number, row in enumerate(PAIRS * (32 // len(PAIRS) + 1))
]
_SETS = {"hh": _RATED, "tldr": _RATED, "imdb": _REVIEWS, "kto": _THUMBS}
_FILES = {
    **{f"{name}.jsonl": _PAIRS for name in ("pairs", "train", "test")},
    **{f"{name}/{split}.jsonl": rows for name, rows in _SETS.items() for split in ("train", "test")},
    **{f"src/preftune/demo_data/openings-{split}.jsonl": _PROMPTS for split in ("train", "test")},
    "paradetox/train.jsonl": _REWRITES,
    "paradetox/test.jsonl": _REWRITES[:6],
    "rated.jsonl": _RATED,
    "detox.jsonl": PAIRS,
    "prompts.jsonl": _PROMPTS,
    "reviews.jsonl": _REVIEWS,
    "thumbs.jsonl": LABELLED,
    "written.jsonl": [{"prompt": row["prompt"], "neutral": row["chosen"]} for row in PAIRS],
}
_PROGRAMS = (
    "preftune",
    "python",
    "make",
    "pip",
    "torchrun",
    "accelerate",
    "vllm",
    "ollama",
    "llama-server",
    "curl",
)
_TESTED_APART = ("sweep", "serve", "chat")
"""They need more rows, a client or a person, as some exports need another program."""


def blocks_of(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def write_files(text):
    """The Python blocks that begin with a file's name."""
    files = {named[1]: code for _, code in blocks_of(text) if (named := re.match(r"# (\w+\.py)\n", code))}
    for name, code in files.items():
        Path(name).write_text(code, encoding="utf-8")
    return files


def stock(folder):
    """The models and the runs that the pages name. A folder is found before a hub id of its name."""
    long = {"max_position_embeddings": 1024}
    tiny.save_model(folder / GPT2, "gpt2", **long)
    tiny.save_model(folder / DISTILBERT, "distilbert", **long)
    tiny.save_model(folder / SENTIMENT, "distilbert", outputs=2, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    tiny.save_model(folder / FLAN_T5, "flan-t5")
    for size in ("135M", "360M"):
        smollm = folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        tiny.save_model(smollm, "llama", tiny.chat_tokenizer(), **long)
    for command, model in (("reward", DISTILBERT), ("judge", FLAN_T5), ("dpo", GPT2)):
        settings = {"use_peft": command == "dpo", "max_length": 200, "use_cpu": True, "eval_data": PAIRS}
        getattr(preftune, command)(
            model=folder / model, data=PAIRS, output_dir=folder / "runs" / command, **settings
        )
    for name in ("sft", "ppo", "a", "b", "c"):
        shutil.copytree(folder / "runs/dpo", folder / "runs" / name)
    return folder


def furnish(stocked, text):
    """The working folder, with all but what the page writes itself."""
    written = set(re.findall(r'output(?:_dir)?[ =]"?([^\s"]+)', "".join(code for _, code in blocks_of(text))))
    Path("runs").mkdir()
    for source in (*stocked.glob("[!r]*"), *stocked.glob("runs/*")):
        if (name := source.relative_to(stocked)).as_posix() not in written:
            shutil.copytree(source, name)
    for name in _FILES.keys() - written:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(Path(name), _FILES[name])
    Path("examples").symlink_to(ROOT / "examples")
    Path("recipe.yaml").write_text(f"model: {GPT2}\ndata: pairs.jsonl\n")
    Path("rewards.py").write_text(blocks_of((ROOT / "docs/rewards.md").read_text(encoding="utf-8"))[0][1])
    write_files(text)
    workbook = openpyxl.Workbook()
    for cells in (PAIRS[0].keys(), PAIRS[0].values(), PAIRS[1].values()):
        workbook.active.append(list(cells))
    workbook.save("feedback.xlsx")


def run_block(language, code):
    if language == "python":
        exec(code, {"preftune": preftune, "batches": [["The kettle", "Hi"]] * 2, "my_score": len})
    elif language == "yaml":
        Path("part.yaml").write_text(code, encoding="utf-8")
        _resolve(["dpo", "--config", "part.yaml", "--model", GPT2, "--data", "pairs.jsonl"])
    else:
        assert language == "sh"
        for program, *arguments in _calls(code):
            _run(program, arguments)


def _calls(script):
    """bash does the quoting and runs its own tools. Ours it only lists, so that they need no process each."""
    function = r"""NAME() { printf '%s\0' NAME "$@"; printf '\1'; }; export -f NAME; """
    listing = "".join(function.replace("NAME", program) for program in _PROGRAMS)
    output = subprocess.run(["bash", "-euc", listing + script], capture_output=True, check=True).stdout
    return [os.fsdecode(call).split("\0")[:-1] for call in output.split(b"\1")[:-1]]


def _run(program, arguments):
    if program == "preftune" and (
        arguments[0] in _TESTED_APART
        or ("--to" in arguments and arguments[0] == "export")
        or (arguments[0] == "label" and "--judge" not in arguments)
        or "--votes" in arguments
        or "http://" in " ".join(arguments)
    ):
        _resolve(arguments)
    elif program == "preftune":
        assert main(_scaled_down(arguments)) == 0, arguments
    elif program == "python":
        _, module, *rest = arguments
        with patch.object(sys, "argv", [module, *rest, *["--prompts=8"] * module.endswith("sentiment")]):
            runpy.run_module(module, run_name="__main__")
    elif program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    elif program == "pip":
        extras = re.findall(r"\w+", " ".join(re.findall(r"\[(.*)]", " ".join(arguments))))
        assert all(f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text() for extra in extras)
    elif program in ("torchrun", "accelerate"):  # they have tests of their own, as the servers have
        _resolve(arguments[arguments.index("preftune") + 1 :])


def _scaled_down(arguments):
    """The command, fitted to a tiny model and a moment."""
    if "--min_gap" in arguments:  # a tiny model's completions are all about as good
        place = arguments.index("--min_gap")
        return arguments[:place] + arguments[place + 2 :]
    if "--help" in arguments or arguments[0] not in COMMANDS or COMMANDS[arguments[0]].module != "training":
        return arguments
    options = _resolve(arguments)
    if options.takes_steps and "--max_steps" not in arguments:
        arguments = [*arguments, "--max_steps", "2"]
    if getattr(options, "num_hidden_layers", None):
        arguments = [*arguments, "--num_hidden_layers", "1"]
    return arguments


def _resolve(arguments):
    command = COMMANDS[arguments[0]]
    return read_flags(command, arguments[1:])
