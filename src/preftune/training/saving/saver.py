"""Write a model so that plain transformers or PEFT loads it, and with it the card, report and summary."""

import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig

from preftune.config.recipes import as_recipe
from preftune.console import say
from preftune.data.examples import Example
from preftune.data.splits.held_out import write_held_out
from preftune.data.splits.overlap import Hashes, write_hashes
from preftune.errors import CannotWrite
from preftune.evaluation import diagnostics, verdicts
from preftune.evaluation.history import History
from preftune.evaluation.report.page import page_of, place_for_report
from preftune.methods.base import BaseMethod
from preftune.models.loading.info import ModelInfo, find_file, quiet_libraries, unwrap
from preftune.models.loading.record import Record
from preftune.models.loading.spec import ModelSpec
from preftune.models.parts import towers
from preftune.models.patches import generation_settings
from preftune.models.scoring.value_head import save_value_head
from preftune.outputs import write_folder
from preftune.run_format import FORMAT_VERSION, MERGED_BASE, SUMMARY_FILE
from preftune.training.saving.card import model_card
from preftune.training.saving.portable import make_portable
from preftune.version import __version__, version_of

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass
class Saver:
    model: Any
    spec: ModelSpec
    record: Record
    value_head: nn.Linear | None = None
    _has_own_base: bool = False

    def save(self, folder: Path) -> None:
        if self.model is unwrap(self.model):
            self._write(self.model, folder)
        else:
            self._write_adapter(folder)
        if self.value_head is not None:
            save_value_head(self.value_head, folder)
        self.record.write(folder)

    def save_run(
        self,
        folder: Path,
        method: BaseMethod,
        facts: dict[str, Any],
        held_out: Sequence[Example],
        trained_on: Hashes | None,
    ) -> tuple[dict[str, Any], Path]:
        """With the model card, the report and the summary. Returns the summary, and the report's path."""
        recipe = as_recipe(method)[0]
        code = {
            key: recipe[name]
            for key, name in (("method_class", "method"), ("loss_function", "loss_function"))
            if recipe.get(name)
        }
        summary = {
            "format_version": FORMAT_VERSION,
            "method": method.name,
            **code,
            **facts,
            "versions": _versions(),
        }
        history = replace(History.read(folder), summary=summary)
        warnings = [*facts.get("warnings", []), *diagnostics.of_run(history)]
        verdict = verdicts.on_run(history)
        summary |= verdict.as_dict() | {"warnings": warnings}
        report, adapter = place_for_report(folder), self.model is not unwrap(self.model)
        texts = {
            "README.md": model_card(
                method, self.spec, summary | {"verdict": verdict.text}, self.record.columns, adapter=adapter
            ),
            report.name: page_of([history], []),
            SUMMARY_FILE: json.dumps(summary, indent=2) + "\n",
        }

        def write(draft: Path) -> None:
            self.save(draft)
            if held_out:
                write_held_out(held_out, draft)
            if trained_on is not None:
                write_hashes(trained_on, draft)
            for name, text in texts.items():
                (draft / name).write_text(text, encoding="utf-8")

        try:
            write_folder(folder, write)
        except CannotWrite as error:
            again = "Or add --resume, which goes on from the last checkpoint."
            raise CannotWrite(error.problem, f"{error.remedy} {again}") from error.__cause__
        return summary, report

    def save_base(self, weights: dict[str, Tensor], run_folder: Path) -> None:
        """Keep the merged model that the new adapter is put on, and make the adapter name it."""
        folder = run_folder.resolve() / MERGED_BASE
        if not folder.exists():  # as it does for a run that is resumed
            write_folder(
                folder, lambda draft: self._write(unwrap(self.model), draft, state_dict=weights), rescue=False
            )
        self.model.active_peft_config.base_model_name_or_path = str(folder)
        self._has_own_base = True

    def _write_adapter(self, folder: Path) -> None:
        # An adapter holds the rows of the tokens that it trains. PEFT would add the whole embedding,
        # which is needed only if the adapter came with one.
        tables = bool(self.spec.info.adapter_tables) and not self._has_own_base
        name = self.model.active_adapter
        self._write(self.model, folder, save_embedding_layers=tables, selected_adapters=[name])
        if name != "default":  # PEFT has put it in a folder of that name
            for file in list((folder / name).glob("adapter_*")):
                file.rename(folder / file.name)
            with suppress(OSError):
                (folder / name).rmdir()

    def _write(self, model: Any, folder: Path, **options: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with _generation_settings_saved_apart(unwrap(model), folder), quiet_libraries():
            model.save_pretrained(folder, **options)
        self.spec.tokenizer.save_pretrained(folder)
        if towers(unwrap(model)):
            _copy_processor_files(self.spec.info, folder)
        make_portable(folder, unwrap(model), self.spec.tokenizer.chat_template)


def _copy_processor_files(info: ModelInfo, folder: Path) -> None:
    """How images, video and sound are prepared. They are copied, since loading them needs other libraries."""
    if info.live is not None and not Path(info.name).is_dir():
        say("note", "the model came from memory, so save its processor beside it yourself")
        return
    # The processor would take an older template of its own over the one that was trained with.
    template = () if (folder / "chat_template.jinja").exists() else ("chat_template.json",)
    for file in (*_PROCESSOR_FILES, *template):
        name, revision = info.home_of(file)
        if found := find_file(name, file, revision):
            (folder / file).write_bytes(found.read_bytes())


@contextmanager
def _generation_settings_saved_apart(model: Any, folder: Path) -> Iterator[None]:
    """PEFT does not save them, and transformers fails on saving some that it loads."""
    if not model.can_generate():
        yield
        return
    with generation_settings(model, GenerationConfig()):
        yield
    model.generation_config.to_json_file(folder / "generation_config.json")


def _versions() -> dict[str, str]:
    libraries = {name: version_of(name) for name in ("torch", "transformers", "accelerate", "peft")}
    return {"preftune": __version__, "python": platform.python_version(), **libraries}
