"""What a model is, as far as can be told before its weights are loaded."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from preftune.console import is_quiet
from preftune.errors import PreftuneError, first_line
from preftune.kinds import Family, Role
from preftune.models.fast.families import position_offset
from preftune.models.loading.classes import are_text_only, can_load_without_towers, needs_multimodal_loader
from preftune.models.loading.record import Record

_TABLE = re.compile(r"(shared|embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.base_layer)?\.weight$")
_CHECK_THE_NAME = "Check the name or path, and --model_revision. For a private model, run `hf auth login`."


@dataclass(frozen=True)
class ModelInfo:
    name: str
    """A hub id or an absolute path; for a model in memory, where it once came from."""
    config: Any
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: Any = None
    """PEFT's configuration, if this is an adapter. `config` is then its base's."""
    record: Record | None = None
    live: Any = None
    """The model itself, if it was passed as an object."""
    declared_base: str | None = None
    """The base as an adapter's file names it, even if it was found elsewhere."""
    leave_out_towers: bool = False
    """For resuming a run whose checkpoints hold the language model alone."""

    @property
    def family(self) -> Family:
        if self.config.is_encoder_decoder:
            return "encoder-decoder"
        masked = self.config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return "encoder" if masked and not getattr(self.config, "is_decoder", False) else "decoder"

    @property
    def role(self) -> Role | None:
        """What the weights were trained as. An encoder without a scoring head is nothing yet."""
        if self.saved_as_classifier or (self.adapter is not None and self.adapter.task_type == "SEQ_CLS"):
            return "reward"
        if self.record and self.record.ranking == "verdict":
            return "judge"
        return None if self.family == "encoder" else "policy"

    def auto_class(self, role: Role) -> str:
        """How the names of transformers' and PEFT's loaders end."""
        if role == "reward":
            return "SequenceClassification"
        if self.family == "encoder-decoder":
            return "Seq2SeqLM"
        whole = needs_multimodal_loader(self.config) and not self.is_without_towers
        return "ImageTextToText" if whole else "CausalLM"

    @property
    def is_without_towers(self) -> bool:
        """A multimodal checkpoint that is loaded as its language model, since the adapter was trained so."""
        if not can_load_without_towers(self.config) or self.role == "reward":
            return False
        return self.leave_out_towers or are_text_only(self.adapter_shapes)

    @property
    def stored_quantization(self) -> dict[str, Any]:
        """The settings of a checkpoint that comes quantised."""
        for config in (self.config, self.config.get_text_config()):
            if settings := getattr(config, "quantization_config", None):
                return settings if isinstance(settings, dict) else settings.to_dict()
        return {}

    @property
    def saved_as_classifier(self) -> bool:
        names = self.config.architectures or [type(self.live).__name__]
        return any("SequenceClassification" in name for name in names)

    @property
    def has_several_labels(self) -> bool:
        return self.role == "reward" and self.adapter is None and self.config.num_labels > 1

    @property
    def weights(self) -> tuple[str, str | None]:
        """The name and revision of the whole model: of an adapter, its base."""
        if self.adapter is None:
            return self.name, self.revision
        return self.adapter.base_model_name_or_path, self.adapter.revision

    def home_of(self, file: str) -> tuple[str, str | None]:
        """The name and revision under which to look for a file: an adapter's own, else its base's."""
        if self.adapter is not None and find_file(self.name, file, self.revision):
            return self.name, self.revision
        return self.weights

    @cached_property
    def adapter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors in a saved adapter, under the names that they have in the base."""
        if self.adapter is None or self.live is not None:
            return {}
        from peft.utils import load_peft_weights

        with loading(f"the adapter {self.name}"):
            weights = load_peft_weights(self.name, device="cpu", revision=self.revision)
        return {key.removeprefix("base_model.model."): tuple(tensor.shape) for key, tensor in weights.items()}

    @property
    def adapter_tables(self) -> dict[str, int]:
        """The whole embeddings that an adapter holds, as PEFT saves them after a resize, with their rows."""
        return {key: shape[0] for key, shape in self.adapter_shapes.items() if _TABLE.search(key)}

    @property
    def vocabulary_size(self) -> int:
        return max(self.adapter_tables.values(), default=self.config.get_text_config().vocab_size)

    @property
    def positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit - position_offset(self.config) if limit and limit > 0 else None


def require_role(info: ModelInfo, role: Role, *, merging: bool = False) -> None:
    """Refuse a model that cannot be used as `role`."""
    if role == "reward" and info.family == "encoder-decoder":
        raise PreftuneError(
            f"{info.name} is an encoder-decoder, which cannot be a reward model.",
            "Give --model a decoder or an encoder, or train this one with `preftune judge`.",
        )
    if role != "reward" and info.family == "encoder":
        raise PreftuneError(
            f"{info.name} is an encoder, so it cannot generate.",
            "Give --model a decoder such as distilbert/distilgpt2, or train this one with `preftune reward`.",
        )
    if role != "reward" and info.role == "reward":
        raise PreftuneError(
            f"{info.name} is a reward model or classifier, so it cannot generate.",
            "Give --model a language model.",
        )
    if info.live is not None and not _has_head_of(info.live, role):
        needed = f"AutoModelFor{info.auto_class(role)}"
        raise PreftuneError(
            f"the model is a {type(info.live).__name__}.", f"Load it with {needed}, or pass its name."
        )
    if info.adapter is not None and role == "reward" and info.role != role and not merging:
        raise PreftuneError(
            f"{info.name} is not a reward model's adapter, so it cannot be continued as one.",
            "Add --merge_adapter, to fold it into its base and train a new one.",
        )


@contextmanager
def loading(what: str, remedy: str = _CHECK_THE_NAME) -> Iterator[None]:
    """Turn a library's failure into one message. Its own reports are off: we check what was loaded."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with quiet_libraries():
            yield
    except PreftuneError:
        raise
    except Exception as error:  # files, the hub, safetensors and model code share no base class
        if "trust_remote_code" in str(error):
            raise PreftuneError(
                f"{what} comes with code of its own.",
                "Read that code, then pass --trust_remote_code to run it.",
            ) from error
        if isinstance(error, ImportError) or "attn_implementation" in str(error):
            remedy = "Install what is missing, or choose another --attn_implementation."
        raise PreftuneError(f"cannot load {what}: {first_line(error)}.", remedy) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Under --quiet: no progress bars from transformers, and no greetings from what it and PEFT import."""
    with ExitStack() as stack:
        if is_quiet():
            hook = transformers.logging.set_tqdm_hook(
                lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
            )
            stack.callback(transformers.logging.set_tqdm_hook, hook)
            for logger in map(logging.getLogger, ("DeepSpeed", "bitsandbytes.backends.cpu.ops")):
                stack.callback(setattr, logger, "disabled", logger.disabled)
                logger.disabled = True
        yield


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    found = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def unwrap(model: Any) -> Any:
    """The transformers model, with any adapter's layers still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_head_of(model: Any, role: Role) -> bool:
    body = unwrap(model)
    if "SequenceClassification" in type(body).__name__:
        return role == "reward"
    return role != "reward" and (body.can_generate() or body.get_output_embeddings() is not None)
