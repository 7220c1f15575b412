"""A reference's scores, kept on disk under a digest of all that they depend on."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from preftune.console import say
from preftune.data.cache import cache_folder, draft_in, mark_as_used
from preftune.data.trees import Item
from preftune.models.scoring.scorer import RowScores, Scorer, score_all
from preftune.version import __version__, version_of

_LORA_SWITCHES = ("scaling", "active_adapters", "merged_adapters", "disable_adapters")


def cached_scores(scorer: Scorer, items: Sequence[Item], label: str, *, per_token: bool = False) -> RowScores:
    """As `score_all`. A file is a checksum of its name and scores, then the totals, then any tokens'."""
    if scorer.sharded:  # no process has the weights to make a digest of
        return score_all(scorer, items, label, per_token=per_token)
    distributed, suffix = scorer.compute.distributed, "-tokens" * per_token
    path = distributed.on_main(lambda: cache_folder("reference") / (_digest(scorer, items) + suffix))
    if (stored := distributed.on_main(lambda: _read(path))) is not None:
        say(label, "read from the cache")
        sizes = [sum(item.tree.completion_lengths) for item in items] if per_token else []
        totals, *tokens = stored.split([len(stored) - sum(sizes), *sizes])
        return RowScores(totals.view(len(items), -1), tokens or None)
    scores = score_all(scorer, items, label, per_token=per_token)
    distributed.on_main(
        lambda: _write(path, torch.cat([scores.totals.flatten(), *(scores.tokens or [])]).numpy().tobytes())
    )
    return scores


def _checksum(path: Path, payload: bytes) -> bytes:
    return xxh3_128(path.name.encode() + payload).digest()


def _read(path: Path) -> Tensor | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:16], content[16:]
    if checksum != _checksum(path, payload):
        say("note", f"the cached reference {path} is damaged, so it is computed again")
        return None
    mark_as_used(path)
    return torch.frombuffer(bytearray(payload), dtype=torch.float32)


def _write(path: Path, payload: bytes) -> None:
    try:
        with draft_in(path.parent) as draft:
            draft.write_bytes(_checksum(path, payload) + payload)
            draft.replace(path)
    except OSError as error:
        say("warning", f"cannot keep the reference in {path.parent}: {error.strerror}.\nSet PREFTUNE_CACHE.")


def _digest(scorer: Scorer, items: Sequence[Item]) -> str:
    config = scorer.model.config
    settings = {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
    libraries = [version_of(name) for name in ("torch", "transformers", "peft")]
    arithmetic = [scorer.compute.device.type, scorer.compute.dtype, scorer.path, config._attn_implementation]
    digest = xxh3_128(repr([__version__, libraries, arithmetic, settings, scorer.output]).encode())
    for part in _state(scorer.model):
        digest.update(part)
    for tree in (tree for item in items for tree in item.trees):
        digest.update(repr([len(tree.prefix), *map(len, tree.branches)]).encode() + tree.prefix.tobytes())
        for branch in tree.branches:
            digest.update(branch.ids.tobytes() + branch.scored.tobytes())
    return digest.hexdigest()


def _state(module: Any) -> Iterator[Any]:
    """The weights as bytes. A new LoRA adapter adds nothing, so its random half is passed over."""
    if hasattr(module, "lora_B"):
        if _adds_nothing(module):
            yield from _state(module.base_layer)
            return
        yield repr([getattr(module, name) for name in _LORA_SWITCHES]).encode()
    elif hasattr(module, "peft_config"):
        for config in module.peft_config.values():
            if config.peft_type != "LORA":
                settings = config.to_dict() | {"inference_mode": None}
                yield repr({k: sorted(v) if isinstance(v, set) else v for k, v in settings.items()}).encode()
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        yield tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy()
    for child in module.children():
        yield from _state(child)


def _adds_nothing(layer: Any) -> bool:
    plain = len(layer.lora_B) > 0 and not getattr(layer, "lora_variant", None)
    return plain and not any(weight.any() for weight in layer.lora_B.parameters())
