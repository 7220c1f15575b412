"""Options of every command that runs a model on data. Each docstring is a heading in `--help`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from preftune.config.reading import ReadOptions
from preftune.config.schema import About, Location, ModelSource, TokenizerSource
from preftune.console import quote
from preftune.errors import PreftuneError
from preftune.placeholders import Form

# SteamSHP's question (Ethayarajh et al. 2022).
DEFAULT_TEMPLATE = (
    "POST: {prompt}\n\nRESPONSE A: {a}\n\nRESPONSE B: {b}\n\nWhich response is better? RESPONSE"
)
DEFAULT_LABELS = ("A", "B")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Model"""

    model: Annotated[
        ModelSource,
        About("a hub id, or a model, adapter, run or checkpoint folder", aliases=("model_name_or_path",)),
    ]
    base_model: Annotated[
        Location | None, About("the base of an adapter, instead of the one that the adapter names")
    ] = None
    tokenizer: Annotated[
        TokenizerSource | None,
        About("a tokenizer other than the model's own", aliases=("tokenizer_name", "processing_class")),
    ] = None
    model_revision: Annotated[
        str | None, About("branch, tag or commit on the hub", aliases=("revision",))
    ] = None
    trust_remote_code: Annotated[bool, About("run code that comes with the model")] = False
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        About(
            "precision of the arithmetic; auto is bfloat16 on a CUDA device that has it, else float32",
            aliases=("torch_dtype", "bnb_4bit_compute_dtype"),
            replaces=("bf16", "fp16"),
        ),
    ] = "auto"
    bf16: Annotated[bool, About("same as --dtype bfloat16", replaces=("dtype", "fp16"))] = False
    fp16: Annotated[bool, About("same as --dtype float16", replaces=("dtype", "bf16"))] = False
    load_in_4bit: Annotated[
        bool | None,
        About("keep frozen weights in 4 bits, for QLoRA (default: as trained)", replaces=("load_in_8bit",)),
    ] = None
    load_in_8bit: Annotated[bool | None, About("or in 8 bits", replaces=("load_in_4bit",))] = None
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], About("the 4-bit format")] = "nf4"
    bnb_4bit_use_double_quant: Annotated[
        bool, About("quantise its scales too", aliases=("use_bnb_nested_quant",))
    ] = True
    use_cpu: Annotated[bool, About("stay on the CPU even if there is a GPU")] = False
    fast_path: Annotated[
        bool, About("compute each token once; false runs the model the plain, padded way")
    ] = True
    attn_implementation: Annotated[
        str | None, About("transformers' attention for the plain path: eager, sdpa, flash_attention_2")
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        About(
            "tokens in a micro-batch; lower it if out of memory (default: by device and free memory)",
            at_least=1,
        ),
    ] = None

    def __post_init__(self) -> None:
        if len(({self.dtype} - {"auto", "float32"}) | self._half_flags()) > 1:
            raise PreftuneError(
                "both bfloat16 and float16 are asked for.", "Keep one of --dtype, --bf16, --fp16."
            )
        if self.load_in_4bit and self.load_in_8bit:
            raise PreftuneError(
                "both 4 and 8 bits are asked for.", "Keep one of --load_in_4bit, --load_in_8bit."
            )
        if not self.load_in_4bit and (
            self.bnb_4bit_quant_type != "nf4" or not self.bnb_4bit_use_double_quant
        ):
            raise PreftuneError("a 4-bit format is given, but not asked for.", "Add --load_in_4bit.")

    def _half_flags(self) -> set[str]:
        return {name for name, flag in (("bfloat16", self.bf16), ("float16", self.fp16)) if flag}

    @property
    def precision(self) -> str:
        return next(iter(self._half_flags()), self.dtype)


@dataclass(frozen=True, kw_only=True)
class ProcessorOptions:
    """Tokens"""

    max_length: Annotated[
        int | None,
        About(
            "tokens of prompt and completion together; for an encoder-decoder, of each "
            "(default: as trained, else 1024 or the model's limit)",
            aliases=("max_seq_length",),
            at_least=4,
        ),
    ] = None
    max_prompt_length: Annotated[
        int | None, About("tokens of the prompt alone", aliases=("max_source_length",), at_least=1)
    ] = None
    max_completion_length: Annotated[
        int | None, About("tokens of each completion alone", aliases=("max_target_length",), at_least=1)
    ] = None
    overlong: Annotated[Literal["cut", "drop"], About("a row over a limit is truncated (cut) or dropped")] = (
        "cut"
    )
    chat_template: Annotated[
        str | None,
        About(
            "auto, none (strings stay as they are), chatml, or Jinja as a file or as text "
            "(default: as trained, else auto)"
        ),
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, About("variables for the chat template, as JSON")
    ] = None
    split_special_tokens: Annotated[
        bool | None,
        About("read control tokens in the data as plain text; false for templated text (default: true)"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class CriterionOptions:
    """Reward models with several heads"""

    criterion_weights: Annotated[
        dict[str, Any] | None,
        About('the weight of each head in the reward, as in {"helpful": 1, "safe": 2}; 0 for one not named'),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LanguageOptions:
    """Languages (default: as the model was trained)"""

    src_lang: Annotated[
        str | None, About("for NLLB and M2M100, the prompt's language: a code, or a column as '{lang}'")
    ] = None
    tgt_lang: Annotated[str | None, About("the completion's language, likewise (default: the prompt's)")] = (
        None
    )
    language_codes: Annotated[
        dict[str, str] | None, About('the model\'s code for each such value, as in {"en": "eng_Latn"}')
    ] = None


@dataclass(frozen=True, kw_only=True)
class CommonOptions(LanguageOptions, ProcessorOptions, ReadOptions, ModelOptions):
    def __post_init__(self) -> None:
        ModelOptions.__post_init__(self)
        ReadOptions.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(CommonOptions):
    """Judge"""

    judge_template: Annotated[
        str | None,
        About(
            f"the question, with {{prompt}}, {{a}} and {{b}} (default: as trained, else {DEFAULT_TEMPLATE!r})"
        ),
    ] = None
    judge_labels: Annotated[
        list[str] | None, About("the two verdicts, for {a} and for {b} (default: as trained, else A B)")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names = sorted(Form.of(self.judge_template or DEFAULT_TEMPLATE).names)
        if names not in (["a", "b"], ["a", "b", "prompt"]):
            raise PreftuneError(
                f"--judge_template has the placeholders {quote(names)}.",
                "Give it {a}, {b} and {prompt}, once each. Write other braces as {{ and }}.",
            )
        if self.judge_labels is not None and not len(self.judge_labels) == len(set(self.judge_labels)) == 2:
            raise PreftuneError(
                f"--judge_labels is {quote(self.judge_labels)}.", "Give two different labels."
            )
