"""PPO's value head: one linear layer on the states that the policy's own head reads."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn

from preftune.console import say
from preftune.models.loading.info import ModelInfo, find_file, loading
from preftune.run_format import VALUE_HEAD_FILE


def load_value_head(model: Any, info: ModelInfo) -> nn.Linear:
    """The one that was saved with the model, or else one that expects nothing."""
    table = model.get_output_embeddings().weight
    head = nn.Linear(table.shape[1], 1, device=table.device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    with loading(f"the value head of {info.name}", f"Restore {VALUE_HEAD_FILE}, or delete it."):
        if file := find_file(info.name, VALUE_HEAD_FILE, info.revision) if _may_have_one(info) else None:
            weights = load_file(file)  # LLaMA-Factory's has TRL's names
            head.load_state_dict({key.removeprefix("v_head.summary."): weights[key] for key in weights})
            say("note", f"continuing the value head of {info.name}")
        else:
            say_if_value_head_unused(info)
    return head


def say_if_value_head_unused(info: ModelInfo) -> None:
    """Some trainers save a reward model as a language model with such a file beside it."""
    files = (VALUE_HEAD_FILE, "value_head.bin") if _may_have_one(info) else ()
    with loading(f"the value head of {info.name}"):
        file = next((file for file in files if find_file(info.name, file, info.revision)), None)
    if file and info.record:
        say("note", f"the value head of {info.name} is not used; only ppo continues it")
    elif file:
        say(
            "warning",
            f"{info.name} has a value head ({file}), which is not used: it is read as a language model.\n"
            "If it is a reward model, save it as a sequence classifier.",
        )


def _may_have_one(info: ModelInfo) -> bool:
    """A model in memory may have come from anywhere."""
    return info.live is None or info.record is not None


def save_value_head(head: nn.Linear, folder: Path) -> None:
    save_file(head.state_dict(), folder / VALUE_HEAD_FILE)
