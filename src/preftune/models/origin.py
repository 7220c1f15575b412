"""Find out what `--model` is before loading any weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from preftune.errors import PreftuneError, first_line
from preftune.kinds import Family, Role
from preftune.models.families import position_offset
from preftune.models.record import MERGED_BASE, RECORD_FILE, Record
from preftune.options.common import ModelOptions

_TABLE = re.compile(r"(shared|embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.base_layer)?\.weight$")
_CHECK_THE_NAME = "Check the name or path, and --model_revision. For a private model, run `hf auth login`."
_WHOLE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Origin:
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
        return "Seq2SeqLM" if self.family == "encoder-decoder" else "CausalLM"

    @property
    def saved_as_classifier(self) -> bool:
        names = self.config.architectures or [type(self.live).__name__]
        return any("SequenceClassification" in name for name in names)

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


def locate_model(options: ModelOptions) -> Origin:
    base = None if options.base_model is None else str(options.base_model)
    return locate(options.model, options.model_revision, options.trust_remote_code, base)


def locate(
    model: Any, revision: str | None = None, trust_remote_code: bool = False, base: str | None = None
) -> Origin:
    """`base` overrides the one that an adapter names."""
    named = isinstance(model, str)
    origin = _locate_name(model, revision, trust_remote_code, base) if named else _describe(model)
    if base and (origin.adapter is None or not named):
        raise PreftuneError(f"--base_model is given, but {origin.name} is not a saved adapter.", "Remove it.")
    kind = type(origin.config)
    runnable = (
        [modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING]
        if origin.family == "encoder-decoder"
        else [
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
            modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        ]
    )
    if not any(kind in mapping for mapping in runnable) and not getattr(origin.config, "auto_map", None):
        raise PreftuneError(
            f"{origin.name} is a {origin.config.model_type} model, not a language model.", "Give --model one."
        )
    if origin.adapter is not None and origin.adapter.is_prompt_learning:
        raise PreftuneError(
            f"{origin.name} is a prompt-tuning adapter.", "Use a LoRA adapter or a whole model."
        )
    return origin


def require_role(origin: Origin, role: Role, *, merging: bool = False) -> None:
    """Refuse a model that cannot be used as `role`."""
    if role == "reward" and origin.family == "encoder-decoder":
        raise PreftuneError(
            f"{origin.name} is an encoder-decoder, which cannot be a reward model.",
            "Give --model a decoder or an encoder, or train this one with `preftune judge`.",
        )
    if role != "reward" and origin.family == "encoder":
        raise PreftuneError(
            f"{origin.name} is an encoder, so it cannot write answers.",
            "Give --model a decoder such as distilbert/distilgpt2, or train this one with `preftune reward`.",
        )
    if role != "reward" and origin.role == "reward":
        raise PreftuneError(
            f"{origin.name} is a reward model or classifier, so it cannot write answers.",
            "Give --model a language model.",
        )
    if origin.live is not None and (role == "reward") != _has_scoring_head(origin.live):
        needed = f"AutoModelFor{origin.auto_class(role)}"
        raise PreftuneError(
            f"the model is a {type(origin.live).__name__}.", f"Load it with {needed}, or pass its name."
        )
    if origin.adapter is not None and role == "reward" and origin.role != role and not merging:
        raise PreftuneError(
            f"{origin.name} is not a reward model's adapter, so it cannot be continued as one.",
            "Add --merge_adapter, to fold it into its base and train a new one.",
        )


@contextmanager
def loading(what: str, remedy: str = _CHECK_THE_NAME) -> Iterator[None]:
    """Turn a library's failure into one message. Its own reports are off: we check what was loaded."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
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


def _locate_name(name: str, revision: str | None, trust_remote_code: bool, base: str | None) -> Origin:
    path = Path(name).expanduser()
    if path.is_dir():
        if not any((path / file).exists() for file in ("config.json", "adapter_config.json")):
            raise PreftuneError(
                f"{name} holds no model.",
                "Name a finished run, a folder under its checkpoints/, or a saved model.",
            )
        if revision:
            raise PreftuneError(f"{name} is a folder, which has no revisions.", "Remove --model_revision.")
        name = str(path.resolve())
    elif path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise PreftuneError(
            f"{name} is not a folder.", "Give a model's folder, or a hub id such as org/name."
        )

    with loading(f"the model {name}"):
        file = find_file(name, RECORD_FILE, revision)
        record = Record.read(file) if file else None
        if not _is_adapter(name, revision):
            config = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=trust_remote_code
            )
            return Origin(name, config, revision, trust_remote_code, record=record)
        from peft import PeftConfig

        adapter = PeftConfig.from_pretrained(name, revision=revision)
    declared = adapter.base_model_name_or_path
    if base not in (None, declared):
        adapter.revision = None
    base = adapter.base_model_name_or_path = _find_base(name, base, declared)
    with loading(f"{base}, the base of the adapter {name}", "Say where the base is, with --base_model."):
        config = transformers.AutoConfig.from_pretrained(
            base, revision=adapter.revision, trust_remote_code=trust_remote_code
        )
    return Origin(name, config, revision, trust_remote_code, adapter, record, declared_base=declared)


def _is_adapter(name: str, revision: str | None) -> bool:
    """Some trainers save the base's configuration beside an adapter."""
    if Path(name).is_dir() and any(Path(name, file).exists() for file in _WHOLE_WEIGHTS):
        return False
    return find_file(name, "adapter_config.json", revision) is not None


def _find_base(adapter: str, given: str | None, declared: str | None) -> str:
    base = given or declared
    if not base:
        raise PreftuneError(f"the adapter {adapter} does not name its base.", "Give it with --base_model.")
    places = [Path(base).expanduser()]
    if not given and places[0].name == MERGED_BASE:  # it moves with its run
        folder = Path(adapter)
        places.insert(
            0, (folder.parent.parent if folder.parent.name == "checkpoints" else folder) / MERGED_BASE
        )
    if found := next((place for place in places if place.is_dir()), None):
        return str(found.resolve())
    if base.startswith((".", "/", "~")) or base.count("/") > 1:
        raise PreftuneError(
            f"the base of the adapter {adapter} is {base}, which is not a folder.",
            "Say where the base is, with --base_model.",
        )
    return base


def find_file(name: str, file: str, revision: str | None) -> Path | None:
    found = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def _describe(model: Any) -> Origin:
    if not isinstance(model, nn.Module) or not hasattr(model, "name_or_path"):
        raise PreftuneError(
            f"model is a {type(model).__name__}.", "Pass a name, a path or a transformers model."
        )
    if hasattr(model, "peft_config") and unwrap(model) is model:
        raise PreftuneError(
            "the model has an adapter's layers in it, but is not a PeftModel.",
            "Pass the PeftModel (a run's .model), or load the model again.",
        )
    name = str(model.name_or_path or "model")
    record = Path(name, RECORD_FILE)
    return Origin(
        name,
        model.config,
        adapter=getattr(model, "active_peft_config", None),
        record=Record.read(record) if record.is_file() else None,
        live=model,
    )


def unwrap(model: Any) -> Any:
    """The transformers model, with any adapter's layers still in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _has_scoring_head(model: Any) -> bool:
    return "SequenceClassification" in type(unwrap(model)).__name__
