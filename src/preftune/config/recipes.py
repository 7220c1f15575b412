"""Recipes: those that come with the package, and the options of a run as they are saved and shown."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from preftune.config.importing import as_built_in, import_path
from preftune.errors import PreftuneError
from preftune.run_format import TO_REPEAT

_FOLDER = Path(__file__).parent.parent / "recipes"

_PATHS = (
    "model",
    "base_model",
    "ref_model",
    "tokenizer",
    "data",
    "eval_data",
    "chat_template",
    "judge",
    "rubric",
)
_LISTS_OF_PATHS = ("reward_model", "reward_function", "callbacks", "tools")
_CODE = ("loss_function", "method", "environment")
_OF_ONE_START = ("config", "resume", "dry_run", "overwrite_output_dir", "quiet")
"""They say how a run was started, not what it is."""


def shipped_recipes() -> dict[str, Path]:
    """Each begins with its command, and then says what it is for."""
    return dict(sorted((recipe.stem, recipe) for recipe in _FOLDER.glob("*.yaml")))


def find_recipe(name: str) -> Path:
    """A file, or else the name of a shipped recipe."""
    path = Path(name).expanduser()
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    return shipped_recipe(name, "a YAML file, or one")


def shipped_recipe(name: str, wanted: str = "one") -> Path:
    shipped = shipped_recipes()
    if name not in shipped:
        raise PreftuneError(f"there is no recipe {name}.", f"Give {wanted} of {', '.join(shipped)}.")
    return shipped[name]


def changed(values: dict[str, Any], cls: type) -> dict[str, str]:
    """Those that differ from the defaults of `cls`."""
    defaults = {field.name: field.default for field in fields(cls)}
    return {name: written(value) for name, value in values.items() if value != defaults.get(name)}


def written(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(map(written, value))
    return json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")


def absolute(name: str) -> str:
    """A function's name may follow its file's."""
    if built_in := as_built_in(name):
        return f"json_schema={absolute(built_in[1])}" if built_in[0] == "json_schema" else name
    path = Path(name).expanduser()
    local = os.path.exists(path) or "*" in name or ".py:" in name  # noqa: PTH110 (Path.exists fails on a long text)
    return str(path.absolute()) if local else name


def as_recipe(method: Any) -> tuple[dict[str, Any], str]:
    """The options, and a comment on how to use them. Paths are made absolute, to work from anywhere."""
    recipe: dict[str, Any] = {}
    objects = []
    for name, value in ((field.name, getattr(method, field.name)) for field in fields(method)):
        if (
            name in _CODE and value is not None
        ):  # named even if it cannot be imported, so that no repeat omits it
            recipe[name] = absolute(value) if isinstance(value, str) else import_path(value)
        elif value is None or name not in (*_PATHS, *_LISTS_OF_PATHS):
            recipe[name] = value
        elif name in _PATHS and isinstance(value, str):
            recipe[name] = absolute(value)
        elif names_several(value):
            recipe[name] = [absolute(str(entry)) for entry in value]
        else:
            objects.append(name)
    for name in _OF_ONE_START:
        del recipe[name]
    if isinstance(method.deepspeed, str):
        recipe["deepspeed"] = absolute(method.deepspeed)
    comment = f"{TO_REPEAT} preftune {method.command} --config config.yaml --output_dir NEW_FOLDER\n"
    if objects:
        comment += f"# Passed as Python objects, so give them again: {', '.join(objects)}\n"
    return recipe, comment


def paths_in(recipe: dict[str, Any]) -> list[str]:
    """The models, data and code that a run reads."""
    values = [recipe.get(name) for name in (*_PATHS, *_LISTS_OF_PATHS)]
    names = [name for value in values if value for name in ([value] if isinstance(value, str) else value)]
    return [name for name in names if not as_built_in(name)]


def names_several(data: Any) -> bool:
    return (
        isinstance(data, list | tuple) and bool(data) and all(isinstance(e, str | os.PathLike) for e in data)
    )
