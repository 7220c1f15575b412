"""Send a model and its card to the hub. Only files that are known to hold no data go."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from transformers.dynamic_module_utils import get_relative_import_files

from preftune.config.running import HubOptions
from preftune.console import say
from preftune.errors import PreftuneError, first_line
from preftune.run_format import MODEL_FILES, RECORD_FILE

_NAMING_CODE = ("config.json", "tokenizer_config.json")
_LOADED = re.compile(
    rf"{MODEL_FILES.pattern}|(pytorch|adapter)_model(-[0-9]+-of-[0-9]+)?\.bin(\.index\.json)?"
)
"""Left from an earlier upload, one of these would be loaded with the new model, or in its place."""


def open_repository(options: HubOptions, folder: Path) -> str:
    """Before the work, so that a missing token costs nothing. Returns the repository's full name."""
    api, name = HfApi(), options.hub_model_id or folder.resolve().name
    with _asking(f"cannot create {name} on the hub", "Run `hf auth login`, and check --hub_model_id."):
        name = api.create_repo(name, private=options.hub_private_repo, exist_ok=True).repo_id
        public = not api.model_info(name).private
    if public and options.hub_private_repo:
        raise PreftuneError(
            f"{name} exists on the hub, and is public.",
            "Choose another --hub_model_id, or pass --hub_private_repo False.",
        )
    return name


def upload(folder: Path, repository: str, again: str) -> None:
    """`again` is how to retry."""
    files = sorted(
        {*(path for path in folder.iterdir() if MODEL_FILES.fullmatch(path.name)), *_own_code(folder)}
    )
    additions = [CommitOperationAdd(path.name, _without_local_paths(path)) for path in files]
    api, names = HfApi(), [path.name for path in files]
    with _asking(f"the upload to {repository} failed", f"The model is safe in {folder}. {again}"):
        stale = [
            name for name in api.list_repo_files(repository) if _LOADED.fullmatch(name) and name not in names
        ]
        stale = [] if _is_the_base(repository, folder) else stale
        operations: list[Any] = [*additions, *map(CommitOperationDelete, stale)]
        api.create_commit(repository, operations, commit_message="Upload a model trained with preftune")
    say("uploaded", f"{', '.join(names)} to {repository}")
    if stale:
        say(
            "note",
            f"removed an earlier model's {', '.join(stale)} there; its history keeps them",
        )


def _is_the_base(repository: str, folder: Path) -> bool:
    """An adapter that is uploaded beside its own base still needs those files."""
    config = folder / "adapter_config.json"
    base = json.loads(config.read_bytes()).get("base_model_name_or_path") if config.exists() else None
    return str(base).lower() == repository.lower()


def _own_code(folder: Path) -> set[Path]:
    """The modules that its settings name, and what those import. Other Python files may be the user's."""
    settings = [json.loads(path.read_bytes()) for name in _NAMING_CODE if (path := folder / name).exists()]
    named = re.findall(r'"(\w+)\.\w+"', json.dumps([own.get("auto_map") for own in settings]))
    modules = {path for name in named if (path := folder / f"{name}.py").exists()}
    return modules | {Path(name) for path in modules for name in get_relative_import_files(path)}


def _without_local_paths(path: Path) -> Path | bytes:
    """They mean nothing elsewhere, and may name their owner."""
    if path.name not in (RECORD_FILE, "adapter_config.json", "tokenizer_config.json", "config.json"):
        return path
    content = json.loads(path.read_bytes())
    for key in ("reference", "reference_base", "base_model_name_or_path", "name_or_path", "_name_or_path"):
        if isinstance(content.get(key), str) and Path(content[key]).is_absolute():
            content[key] = None
            if key == "base_model_name_or_path":
                say(
                    "warning",
                    "the adapter's base is a local folder, which is not uploaded; see `preftune export`",
                )
    return json.dumps(content, indent=2).encode()


@contextmanager
def _asking(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's clients share no base class for their errors
        raise PreftuneError(f"{problem}: {first_line(error)}.", remedy) from error
