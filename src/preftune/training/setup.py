"""What is settled about a run before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

from accelerate import Accelerator

from preftune.config.recipes import as_recipe, changed, paths_in
from preftune.config.sampling import PromptOptions
from preftune.config.training import ReferenceOptions
from preftune.console import say
from preftune.data.layouts.columns import Columns
from preftune.data.processors.prompts import completion_budgets
from preftune.data.splits.overlap import Hashes
from preftune.distributed import Distributed
from preftune.errors import PreftuneError
from preftune.generation.episodes import Conversation
from preftune.methods.base import BaseMethod
from preftune.models.devices import Compute, choose_compute
from preftune.models.loading.info import ModelInfo, require_role
from preftune.models.loading.locating import locate_model, locate_reference
from preftune.models.loading.record import Record
from preftune.models.loading.spec import ModelSpec, make_spec
from preftune.models.loading.weights import check_adapter_options, has_a_fingerprint
from preftune.models.scoring.choice import load_reference
from preftune.models.scoring.scorer import Scorer
from preftune.training.engines.runtime import check_runtime, join
from preftune.training.folder import RunFolder

M = TypeVar("M", bound=BaseMethod)

_T5_FACTOR = 5
_LORA_FACTOR, _HIGHEST_WITH_LORA = 10, 1e-3
_WIDEST_AT_THE_FULL_RATE = 1024


@dataclass(frozen=True)
class RunSetup:
    spec: ModelSpec
    ref_model: ModelInfo | None
    """The reference, if it is another model than the one that is trained."""
    columns: Columns
    folder: RunFolder
    distributed: Distributed
    accelerator: Accelerator
    conversation: Conversation
    scorers: Sequence[str] = ()
    """The rewards that the run learns from, or that ranked its pairs."""
    trained_on: Hashes | None = None
    """Of its training rows, and those of the runs that it continues."""

    @classmethod
    def of(cls, method: BaseMethod, forms: set[type], columns: Columns, folder: RunFolder) -> Self:
        distributed = Distributed.from_env()
        accelerator = join(method, distributed)
        folder.path = distributed.on_main(lambda: folder.path)  # each has read the time for itself
        info = locate_model(method)
        require_role(info, method.role, merging=method.merge_adapter)
        reference = _ref_model(method, info)
        conversation = Conversation.of(method)
        spec = make_spec(info, method.role, method, forms=conversation.forms(forms), training=True)
        conversation.format_for(spec)
        check_adapter_options(spec, method)
        starts = [name for own in (info, reference) if own for name in (own.name, own.weights[0])]
        folder.require_kept([*starts, *paths_in(as_recipe(method)[0])])
        return cls(spec, reference, columns, folder, distributed, accelerator, conversation)

    def resolve(self, method: M) -> M:
        """Fill in the options that depend on the model, the device or the time."""
        spec, columns, compute = self.spec, self.columns, choose_compute(method, self.distributed)
        config = spec.processor.config
        changes: dict[str, Any] = {
            "output_dir": str(self.folder.path),
            "learning_rate": learning_rate_of(method, spec.info),
            "batch_size": method.global_batch_size,
            "per_device_train_batch_size": None,
            "gradient_accumulation_steps": None,
            "dtype": compute.dtype_name,
            "report_to": method.trackers if len(method.trackers) > 1 else (method.trackers or ["none"])[0],
            "bf16": False,
            "fp16": False,
            "max_batch_tokens": None if compute.budget_follows_memory else compute.max_batch_tokens,
            "chat_template": method.chat_template or ("auto" if config.strings_as_turns else "none"),
            "columns": columns.names or method.columns,
            "prompt_template": columns.prompt_template or method.prompt_template,
            "prefixes": columns.prefixes or method.prefixes,
            "prefix_column": columns.prefix_column if columns.prefixes else None,
        }
        if not method.takes_steps:
            changes |= {"learning_rate": None, "batch_size": None}
        if kind := spec.quantization:  # it may come from the model's own run
            changes |= {"load_in_4bit": kind != "int8" or None, "load_in_8bit": kind == "int8" or None}
            if kind != "int8":
                changes |= {
                    "bnb_4bit_quant_type": kind[:3],
                    "bnb_4bit_use_double_quant": kind.endswith("double"),
                }
        for name, value in asdict(config).items():
            if hasattr(method, name):
                changes[name] = getattr(method, name) if value in ({}, None) else value
        if isinstance(method, PromptOptions):
            changes |= {
                "max_new_tokens": completion_budgets(method, spec.processor)[-1],
                "max_completion_length": None,
            }
        method = replace(method, **changes)
        check_runtime(method, spec, self.distributed)
        shown = changed(as_recipe(method)[0], type(method))
        say("options", "\n".join(f"{name}: {value}".replace("\n", "\\n") for name, value in shown.items()))
        return method

    def load_ref_model(self, method: BaseMethod) -> Scorer | None:
        return load_reference(self.ref_model, self.spec, method, self.distributed) if self.ref_model else None

    def record(self, method: BaseMethod) -> Record:
        spec, earlier = self.spec, self.spec.info.record
        record = Record(
            method.name,
            spec.processor.config,
            method.ranking,
            columns=self.columns,
            beta=method.reward_scale,
            scorers=sorted({*self.scorers, *(earlier.scorers if earlier else [])}),
            quantization=spec.quantization,
            loss_function=method.loss_name,
            criterion_column=getattr(method, "criterion_column", None) if spec.criteria else None,
        )
        reference = self.ref_model or spec.info
        # A model in memory may differ from the one that it was loaded from.
        if not method.needs_reference or reference.live is not None:
            return record
        base = None if reference.adapter is None else reference.weights[0]
        return replace(
            record, reference=reference.name, reference_revision=reference.revision, reference_base=base
        )

    def with_fingerprints(
        self, record: Record, method: BaseMethod, compute: Compute, marks: dict[str, str]
    ) -> Record:
        """`marks` are those of the model and the reference as they were loaded."""
        info = self.spec.info
        if info.live is not None or not has_a_fingerprint(self.spec, compute):
            return record
        if info.adapter is None:
            base = marks["the model"] if method.use_peft else None
        else:  # the start's includes its adapter, and a merged base is kept in the run's folder
            base = info.record.base_fingerprint if info.record and not method.merge_adapter else None
        reference = marks.get("the reference") or (marks["the model"] if info.adapter is None else None)
        return replace(record, base_fingerprint=base, reference_fingerprint=record.reference and reference)


def _ref_model(method: BaseMethod, policy: ModelInfo) -> ModelInfo | None:
    if not isinstance(method, ReferenceOptions) or method.ref_model in (None, method.model):
        return None
    if method.ref_model != "none":
        return locate_reference(method.ref_model, policy)
    if method.needs_reference:
        raise PreftuneError(
            f"{method.name} needs a reference.",
            "Remove --ref_model, and it is --model as it is at the start.",
        )
    return None


def learning_rate_of(method: BaseMethod, info: ModelInfo) -> float:
    if method.learning_rate is not None:
        return method.learning_rate
    return default_learning_rate(type(method), info.config, lora=method.use_peft or info.adapter is not None)


def default_learning_rate(method: type[BaseMethod], config: Any, *, lora: bool) -> float:
    """docs/methods.md has the grounds for each factor."""
    rate = method.full_learning_rate
    if method.imitates and config.model_type in ("t5", "mt5"):
        rate *= _T5_FACTOR
    if lora:
        rate = min(_LORA_FACTOR * rate, _HIGHEST_WITH_LORA)
    else:
        width = getattr(config.get_text_config(), "hidden_size", None) or _WIDEST_AT_THE_FULL_RATE
        rate *= min(1, _WIDEST_AT_THE_FULL_RATE / width)
    return float(f"{rate:.3g}")
