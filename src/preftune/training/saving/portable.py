"""Add to a saved model's settings what other programs look for, and transformers 5 keeps elsewhere.

transformers 4, Ollama and llama.cpp would otherwise take defaults for them, most often without a word.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Settings = dict[str, Any]


def make_portable(folder: Path, model: Any, chat_template: object) -> None:
    _change(folder / "config.json", lambda own: _with_older_model_keys(own) | _t5_head(own, model))
    _change(folder / "tokenizer_config.json", lambda own: _with_older_tokenizer_keys(own, chat_template))


def _change(path: Path, change: Callable[[Settings], Settings]) -> None:
    if path.exists():
        settings = change(json.loads(path.read_bytes()))
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _t5_head(config: Settings, model: Any) -> Settings:
    """transformers 5 calls every T5's head tied. Told so, transformers 4 would drop it."""
    if config.get("model_type") not in ("t5", "mt5", "umt5") or config.get("scale_decoder_outputs"):
        return {}
    return {"tie_word_embeddings": False} if model.lm_head.weight is not model.shared.weight else {}


def _with_older_model_keys(config: Settings) -> Settings:
    config = config | ({"torch_dtype": config["dtype"]} if config.get("dtype") else {})
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _with_older_model_keys(config["text_config"])
    rope = config.get("rope_parameters") or {}
    if config.get("model_type") in ("gemma3_text", "gemma3n_text") and "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return config
    on_top = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in on_top}
    if str(config.get("model_type")).startswith("gpt_neox"):
        config |= {
            "rotary_emb_base": rope["rope_theta"],
            "rotary_pct": rope.get("partial_rotary_factor", 1.0),
        }
    if config.get("model_type") == "phi3" and "long_factor" in rope:  # transformers 4 refuses any other key
        scaling = {"type": "longrope", **{name: rope[name] for name in ("long_factor", "short_factor")}}
        scaling |= {name: rope[name] for name in ("factor", "attention_factor") if name in rope}
    return config | on_top | ({} if scaling in ({}, {"rope_type": "default"}) else {"rope_scaling": scaling})


def _with_older_tokenizer_keys(config: Settings, chat_template: object) -> Settings:
    config = config | ({"chat_template": chat_template} if isinstance(chat_template, str) else {})
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # in transformers 4, that key holds a dict
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
