"""The model card. It holds no data and no path of the machine."""

from pathlib import Path
from typing import Any

import yaml

from preftune.console import count
from preftune.evaluation.text import markdown_table
from preftune.methods.base import Method
from preftune.models.blueprint import Blueprint
from preftune.training.folder import short_name
from preftune.training.usage import usage


def model_card(method: Method, blueprint: Blueprint, summary: dict[str, Any], *, adapter: bool) -> str:
    origin = blueprint.origin
    base = short_name(origin.name, "model") if Path(origin.name).exists() else origin.name
    kind = "reward model" if method.role == "reward" else method.role
    updates = count(summary.get("updates", summary["steps"]), "update")
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if method.role == "reward" else "text-generation",
        "tags": ["preftune", method.name],
        **({"base_model": base} if base == origin.name and "/" in base else {}),
    }
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {base}, trained with `preftune {method.name}`",
        f"{'A LoRA adapter for a' if adapter else 'A'} {kind}, "
        f"trained for {updates} on {count(summary['rows']['used'], 'row')} of "
        f"`{short_name(method.data, 'data')}`. `config.yaml` has every option.",
        *(
            ["## Held-out results", summary["verdict"], markdown_table(summary["eval"])]
            if summary["eval"]
            else []
        ),
        "## Use",
        f"```python\n{usage(blueprint, adapter)}\n```",
        "`preftune.json` says how it was fed: length limits, templates, prefixes and languages.",
    ]
    return "\n\n".join(sections) + "\n"
