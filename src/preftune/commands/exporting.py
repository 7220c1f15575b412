"""`export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune.commands import generating
from preftune.config.decoding import GenerateOptions
from preftune.config.inference import ExportOptions
from preftune.console import console_settings, say
from preftune.errors import PreftuneError, first_line
from preftune.naming import short_name
from preftune.outputs import require_writable

if TYPE_CHECKING:
    from preftune.models.loading.spec import ModelSpec
    from preftune.training.saving.gguf import GGUF
    from preftune.training.saving.ollama import Ollama

CHECK_PROMPTS = (
    *("What is the capital of France?", "Say hello.", "What is two plus two?", "Name a colour."),
    *("Which planet do we live on?", "What is the opposite of hot?", "How many days are in a week?"),
    *("Who wrote Hamlet?", "Is water wet? Answer yes or no.", "Thank you, goodbye!"),
)


def main(options: ExportOptions) -> dict[str, Any]:
    name = short_name(
        str(Path(options.model).resolve()) if isinstance(options.model, str) else options.model, "model"
    )
    folder = Path(str(options.output_dir).replace("{model}", name)).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PreftuneError(f"{folder} already exists.", "Choose another --output_dir, or move it away.")
    require_writable(folder, "--output_dir")
    options.check_hub()

    from preftune.training.saving.exporting import export
    from preftune.training.saving.uploading import open_repository, upload

    target = _target(options, name)
    repository = open_repository(options, folder) if options.push_to_hub else None
    result, spec = export(options, folder)
    if repository:
        upload(folder, repository, "Export it from there to try again.")
        result |= {"repository": repository}
    if target:
        result |= target.deliver(folder, spec)
        result |= {"check": {"target": target.title} | _check(target, folder, spec, options)}
    return result


def _target(options: ExportOptions, name: str) -> Ollama | GGUF | None:
    from preftune.training.saving.gguf import GGUF
    from preftune.training.saving.ollama import Ollama

    if options.to == "ollama":
        return Ollama(options.name or name, options.quantization)
    return GGUF(options.llama_cpp, options.quantization) if options.to == "gguf" else None


def _check(target: Ollama | GGUF, folder: Path, spec: ModelSpec, options: ExportOptions) -> dict[str, Any]:
    """Whether the target's greedy completions are those of the exported folder."""
    from preftune.training.saving.targets import CHECK_TOKENS, Reply, agreement

    if target.missing:
        return {"not_checked": target.missing}
    try:
        theirs = target.complete(CHECK_PROMPTS, spec)
    except OSError as error:
        say("warning", f"{target.title} could not run the model: {first_line(error)}")
        return {"not_checked": f"{target.title} could not run the model"}
    greedy = GenerateOptions(
        model=str(folder),
        data=[{"prompt": prompt} for prompt in CHECK_PROMPTS],
        prompt_template="{prompt}",
        prefixes={},
        do_sample=False,
        max_new_tokens=CHECK_TOKENS,
        max_length=min(4 * CHECK_TOKENS, spec.info.positions or 4 * CHECK_TOKENS),
        dtype="float32",
        use_cpu=options.use_cpu,
        trust_remote_code=options.trust_remote_code,
    )
    with console_settings(quiet=True):
        rows = generating.main(greedy)
        assert not isinstance(rows, dict)
        ours = [Reply(row["completion"], row["finished"]) for row in rows]
    check = agreement(CHECK_PROMPTS, ours, theirs)
    if 2 * check["same"] < check["prompts"]:
        cause = (
            "Quantising changes some; if they" if options.quantization else "Rounding changes a few; if they"
        )
        say(
            "warning",
            f"most completions from {target.title} differ from ours.\n{cause} make no sense, do not ship it.",
        )
    return check
