"""Options that all training methods share. Each docstring is a heading in `--help`."""

import json
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

from preftune.config.common import CommonOptions, CriterionOptions, ModelOptions
from preftune.config.judging import ApiJudgeOptions
from preftune.config.running import CheckpointOptions, HubOptions, ScaleOptions, Strategy, TrackerOptions
from preftune.config.sampling import GenerationEvalOptions, Labels, Models, RewardOptions
from preftune.config.schema import About, DataSource, Function, Functions, Location, ModelSource, PeftSettings
from preftune.distributed import Distributed
from preftune.errors import PreftuneError

_NAMED_HELD_OUT = ("eval_data", "dataset_test_split")
_LORA = (
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_target_parameters",
    "lora_modules_to_save",
)
PER_DEVICE = ("per_device_train_batch_size", "gradient_accumulation_steps")
_SET_BY_PEFT = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")

Schedule = Literal[
    "linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup", "inverse_sqrt"
]
Optimizer = Literal[
    "adamw_torch",
    "adamw_torch_fused",
    "adafactor",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
]


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """Held-out data"""

    eval_data: Annotated[
        DataSource | None,
        About("held-out data, named like --data", several=True, excludes=("eval_fraction", "split_by")),
    ] = None
    dataset_train_split: Annotated[str | None, About("the split to train on (default: train)")] = None
    dataset_test_split: Annotated[
        str | None, About("the split to evaluate on (default: valid* or dev, if there is one)")
    ] = None
    eval_fraction: Annotated[
        float | None,
        About(
            "share of the training prompts to hold out; 0 for no evaluation "
            "(default: 0.05 from 200 rows up, if there is no other held-out data)",
            at_least=0,
            below=1,
            excludes=_NAMED_HELD_OUT,
        ),
    ] = None
    split_by: Annotated[
        str | None, About("a column whose rows stay on one side of that split", excludes=_NAMED_HELD_OUT)
    ] = None
    split_clusters: Annotated[
        bool,
        About(
            "keep rows that share a conversation or a completion, or nearly a prompt, on one side; false "
            "goes by the exact prompt alone"
        ),
    ] = True
    max_train_rows: Annotated[
        int | None,
        About(
            "train on a random sample of this size", aliases=("max_train_samples", "max_samples"), at_least=1
        ),
    ] = None
    max_eval_rows: Annotated[
        int | None,
        About("evaluate on a random sample of this size", aliases=("max_eval_samples",), at_least=1),
    ] = None


@dataclass(frozen=True, kw_only=True)
class MixOptions:
    """Mixing (default: every row once an epoch)"""

    source_weights: Annotated[
        list[float] | None, About("each source's share of the rows that are drawn", at_least=0)
    ] = None
    weight_by: Annotated[str | None, About("a column whose values get shares instead, such as lang")] = None
    weights: Annotated[
        dict[str, Any] | None, About('those shares, as in {"en": 1, "de": 3} (default: equal)')
    ] = None
    shuffle_by: Annotated[
        Literal["row", "conversation"],
        About("conversation keeps a conversation's rows together, so that a step reads their turns once"),
    ] = "row"


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """LoRA"""

    use_peft: Annotated[bool, About("train a LoRA adapter instead of all weights")] = False
    merge_adapter: Annotated[
        bool, About("fold the adapter that --model names into its base, and train a new one")
    ] = False
    lora_r: Annotated[int, About("rank", at_least=1)] = 16
    lora_alpha: Annotated[int, About("the adapter is scaled by alpha / rank", at_least=1)] = 32
    lora_dropout: Annotated[float, About("dropout on the adapter's input", at_least=0, below=1)] = 0.0
    lora_target_modules: Annotated[
        list[str] | None, About("layers to adapt (default: every linear layer but the head)")
    ] = None
    lora_target_parameters: Annotated[
        list[str] | None,
        About(
            "weights to adapt that are in no linear layer, such as experts.gate_up_proj and experts.down_proj"
        ),
    ] = None
    lora_modules_to_save: Annotated[
        list[str] | None, About("layers to train in full and save; a new head always is")
    ] = None
    peft_config: Annotated[
        PeftSettings | None,
        About(
            "a PEFT configuration such as LoraConfig, or its fields as JSON, instead of the options above",
            replaces=_LORA,
        ),
    ] = None

    @property
    def lora_settings(self) -> list[str]:
        """The LoRA options that were moved from their defaults."""
        return [name for name in (*_LORA, "peft_config") if getattr(self, name) != getattr(LoraOptions, name)]

    @property
    def has_adapter_dropout(self) -> bool:
        settings = self.peft_config or {"lora_dropout": self.lora_dropout}
        return any(value for name, value in settings.items() if name.endswith("dropout"))

    def check_peft(self) -> None:
        """A configuration becomes the plain dict that config.yaml holds."""
        if self.peft_config is not None:
            if len(self.lora_settings) > 1:
                raise PreftuneError(
                    f"--peft_config and --{self.lora_settings[0]} both describe the adapter.",
                    "Keep one of the two.",
                )
            object.__setattr__(self, "peft_config", _peft_settings(self.peft_config))
            object.__setattr__(self, "use_peft", True)
        if self.lora_settings and not (self.use_peft or self.merge_adapter):
            raise PreftuneError(f"--{self.lora_settings[0]} is given, but LoRA is off.", "Add --use_peft.")


def _peft_settings(config: Any) -> dict[str, Any]:
    if hasattr(config, "peft_type") and not isinstance(config, type):
        defaults = {field.name: field.default for field in fields(config)}
        config = {name: value for name, value in config.to_dict().items() if value != defaults.get(name)}
    if not isinstance(config, dict):
        raise PreftuneError(
            f"--peft_config is a {type(config).__name__}.", "Pass a peft.LoraConfig, or a dict of its fields."
        )
    kept = {name: value for name, value in config.items() if name not in _SET_BY_PEFT}
    return json.loads(json.dumps({"peft_type": "LORA"} | kept, default=sorted))  # it holds sets and enums


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """A loss of your own"""

    loss_function: Annotated[
        Function | None,
        About(
            "replaces the method's loss: a function from a preftune.Batch to a loss per row, as file.py:name"
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class MethodChoice:
    """A method of your own"""

    method: Annotated[Function, About("a subclass of preftune.Method, as file.py:Class", positional=True)]


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions:
    """Reference"""

    ref_model: Annotated[
        ModelSource | None, About("the model to stay close to (default: --model as it is at the start)")
    ] = None


@dataclass(frozen=True, kw_only=True)
class EvalSampleOptions(GenerationEvalOptions):
    """Generation during evaluation"""

    logged_samples: Annotated[
        int,
        About(
            "held-out prompts whose completions, before and after, go to samples.jsonl; 0 generates nothing, "
            "so the verdict cannot check them",
            at_least=0,
        ),
    ] = 4


@dataclass(frozen=True, kw_only=True)
class WinRateOptions(ApiJudgeOptions, CriterionOptions):
    """A scorer for the verdict, which is then the win rate against the start (it is not trained on)"""

    reward_model: Annotated[Models | None, About("one or more reward models or classifiers")] = None
    reward_label: Annotated[Labels | None, About("for a classifier, the label whose logit is the reward")] = (
        None
    )
    reward_function: Annotated[
        Functions | None, About("one or more functions, as file.py:name or module:name")
    ] = None
    judge: Annotated[
        ModelSource | None,
        About("a judge, local or as openai:MODEL, which sees each two completions in both orders"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """Optimisation"""

    default_batch_size: ClassVar[int] = 8

    learning_rate: Annotated[
        float | None, About("peak learning rate (default: by the method, the model and LoRA)", at_least=0)
    ] = None
    batch_size: Annotated[
        int | None, About("rows per step, over all processes (default: 8)", at_least=1, replaces=PER_DEVICE)
    ] = None
    per_device_train_batch_size: Annotated[
        int | None,
        About(
            "times the next option and the processes, sets --batch_size", at_least=1, replaces=("batch_size",)
        ),
    ] = None
    gradient_accumulation_steps: Annotated[
        int | None,
        About("memory is set by --max_batch_tokens, not by this", at_least=1, replaces=("batch_size",)),
    ] = None
    num_train_epochs: Annotated[float, About("passes over the data", above=0, replaces=("max_steps",))] = 1.0
    max_steps: Annotated[int, About("number of steps, instead of epochs, if above 0", at_least=-1)] = -1
    lr_scheduler_type: Annotated[Schedule, About("how the learning rate moves after the warm-up")] = "linear"
    min_lr_rate: Annotated[
        float, About("where cosine_with_min_lr ends, as a share of the peak", at_least=0, at_most=1)
    ] = 0.1
    warmup_steps: Annotated[
        float, About("steps of warm-up; below 1, a share of the run", aliases=("warmup_ratio",), at_least=0)
    ] = 0.0
    optim: Annotated[
        Optimizer, About("adamw_torch is torch's fused AdamW; those in 8 or 32 bits are bitsandbytes'")
    ] = "adamw_torch"
    weight_decay: Annotated[float, About("on matrices, not on biases and norms", at_least=0)] = 0.0
    adam_beta1: Annotated[float, About("decay of the gradient's mean", at_least=0, below=1)] = 0.9
    adam_beta2: Annotated[float, About("decay of the gradient's square", at_least=0, below=1)] = 0.999
    adam_epsilon: Annotated[float, About("added to AdamW's denominator", above=0)] = 1e-8
    max_grad_norm: Annotated[
        float, About("clip the gradient to this norm; 0 for no clipping", at_least=0)
    ] = 1.0
    gradient_checkpointing: Annotated[
        bool, About("recompute activations: less memory, a third more time")
    ] = False
    torch_compile: Annotated[
        bool, About("compile the norms and feed-forward blocks: a slower start, for long runs on a GPU")
    ] = False
    disable_dropout: Annotated[bool, About("keep the model's dropout off")] = True
    router_aux_loss_coef: Annotated[
        float, About("for a mixture of experts, the weight of its routers' load-balancing loss", at_least=0)
    ] = 0.0
    seed: Annotated[
        int, About("for new weights, the order of rows and the split", at_least=0, below=2**32)
    ] = 42

    @property
    def value_head_rate(self) -> float:
        """The learning rate of any value head, as a multiple of the model's."""
        return 1.0

    @property
    def global_batch_size(self) -> int:
        if self.per_device_train_batch_size is None and self.gradient_accumulation_steps is None:
            return self.batch_size or self.default_batch_size
        per_device = self.per_device_train_batch_size or self.default_batch_size
        return per_device * (self.gradient_accumulation_steps or 1) * Distributed.from_env().world_size


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Output"""

    output_dir: Annotated[Location, About("the run folder; {model}, {data} and {time} are filled in")] = (
        "runs/{model}-{data}-{time}"
    )
    logging_steps: Annotated[
        float, About("steps per line of metrics; below 1, a share of the run", above=0)
    ] = 1.0
    eval_strategy: Annotated[
        Strategy | None,
        About(
            "when to evaluate besides before and after (default: steps with --eval_steps, else epoch)",
            aliases=("evaluation_strategy",),
            replaces=("eval_steps",),
        ),
    ] = None
    eval_steps: Annotated[
        float | None,
        About("steps between evaluations (default: --logging_steps)", above=0, replaces=("eval_strategy",)),
    ] = None
    remove_unused_columns: Annotated[
        bool | None, About("has no effect; accepted so that transformers' command lines work")
    ] = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    HubOptions,
    TrackerOptions,
    ScaleOptions,
    CheckpointOptions,
    OutputOptions,
    OptimizerOptions,
    LoraOptions,
    MixOptions,
    SplitOptions,
    CommonOptions,
):
    @property
    def reads_columns(self) -> bool:
        """Whether code of the user's may read any column of a row."""
        return isinstance(self, WinRateOptions) and bool(self.reward_function)

    @property
    def verdict_rewards(self) -> RewardOptions | None:
        given = isinstance(self, WinRateOptions) and any(
            getattr(self, own.name) != own.default for own in fields(WinRateOptions)
        )
        names = [own.name for part in (ModelOptions, WinRateOptions) for own in fields(part)]
        return (
            RewardOptions(data=self.data, **{name: getattr(self, name) for name in names}) if given else None
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_checkpoints()
        self.check_trackers()
        if isinstance(self, EvalSampleOptions):
            self.check_generation()
        if isinstance(self, WinRateOptions):
            self.check_api_judge(self.judge)
        if self.fsdp and self.deepspeed not in (None, "none"):
            raise PreftuneError("--fsdp and --deepspeed both say how to shard.", "Keep one of the two.")
        if self.min_lr_rate != TrainOptions.min_lr_rate and self.lr_scheduler_type != "cosine_with_min_lr":
            raise PreftuneError(
                "--min_lr_rate is given for another schedule.", "Add --lr_scheduler_type cosine_with_min_lr."
            )
        adam = ("adam_beta1", "adam_beta2", "adam_epsilon")
        if self.optim == "adafactor" and any(getattr(self, n) != getattr(TrainOptions, n) for n in adam):
            raise PreftuneError(
                "Adafactor has none of Adam's settings.", "Remove the options that begin with --adam."
            )
        if self.batch_size not in (None, self.global_batch_size):
            raise PreftuneError(
                f"--batch_size is {self.batch_size}, but --per_device_train_batch_size × "
                f"--gradient_accumulation_steps × processes is {self.global_batch_size}.",
                "Give either --batch_size or the other two.",
            )
        if self.weights and not self.weight_by:
            raise PreftuneError(
                "--weights is given, but no column.", "Add --weight_by, or use --source_weights."
            )
        if self.source_weights and self.weight_by:
            raise PreftuneError("--source_weights and --weight_by both set the mix.", "Keep one of the two.")
        self.check_peft()
        for action in ("eval", "save"):
            strategy = getattr(self, f"{action}_strategy")
            if getattr(self, f"{action}_steps") and strategy not in (None, "steps"):
                raise PreftuneError(
                    f"--{action}_steps is given, but --{action}_strategy is {strategy}.",
                    "Keep one of the two.",
                )
        for name in ("eval_fraction", "split_by"):
            if getattr(self, name) and (self.eval_data is not None or self.dataset_test_split):
                raise PreftuneError(f"--{name} is given as well as held-out data.", "Keep one of the two.")


@dataclass(frozen=True, kw_only=True)
class TrainCommandOptions(LossOptions, ReferenceOptions, EvalSampleOptions, TrainOptions, MethodChoice):
    """Those of `preftune train` that every method has."""

    command: ClassVar[str] = "train"
