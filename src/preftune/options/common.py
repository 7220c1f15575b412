"""Options of every command that runs a model on data. Each docstring is a heading in `--help`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from preftune.console import quote
from preftune.errors import PreftuneError
from preftune.options.schema import About, Live

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from os import PathLike

    from torch import nn
    from transformers import PreTrainedTokenizerBase

    Location: TypeAlias = str | PathLike[str]
    ModelSource: TypeAlias = Location | nn.Module
    TokenizerSource: TypeAlias = Location | PreTrainedTokenizerBase
    DataSource: TypeAlias = Location | Iterable[Mapping[str, Any]] | Mapping[str, Any]
else:
    Location = str
    ModelSource = TokenizerSource = DataSource = str | Live

_FIELDS = ("prompt", "chosen", "rejected", "margin", "completion", "label", "messages", "text", "tools")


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
            aliases=("torch_dtype",),
            replaces=("bf16", "fp16"),
        ),
    ] = "auto"
    bf16: Annotated[bool, About("same as --dtype bfloat16", replaces=("dtype", "fp16"))] = False
    fp16: Annotated[bool, About("same as --dtype float16", replaces=("dtype", "bf16"))] = False
    use_cpu: Annotated[bool, About("stay on the CPU even if there is a GPU")] = False
    fast_path: Annotated[
        bool, About("compute each token once; false runs the model the plain, padded way")
    ] = True
    attn_implementation: Annotated[
        str | None, About("transformers' attention for the plain path: eager, sdpa, flash_attention_2")
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        About("tokens in one forward pass: lower it to save memory (default: by device)", at_least=1),
    ] = None

    def __post_init__(self) -> None:
        if len(({self.dtype} - {"auto", "float32"}) | self._half_flags()) > 1:
            raise PreftuneError(
                "both bfloat16 and float16 are asked for.", "Keep one of --dtype, --bf16, --fp16."
            )

    def _half_flags(self) -> set[str]:
        return {name for name, flag in (("bfloat16", self.bf16), ("float16", self.fp16)) if flag}

    @property
    def precision(self) -> str:
        return next(iter(self._half_flags()), self.dtype)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data"""

    data: Annotated[
        DataSource, About("a file, folder, glob, hub id or save_to_disk folder", aliases=("dataset_name",))
    ]
    dataset_config: Annotated[str | None, About("the configuration of a data set on the hub")] = None
    skip_bad_rows: Annotated[
        bool, About("count and leave out rows that cannot be read, instead of stopping")
    ] = False
    max_length: Annotated[
        int | None,
        About(
            "tokens of prompt and answer together; for an encoder-decoder, of each "
            "(default: as trained, else 1024 or the model's limit)",
            aliases=("max_seq_length",),
            at_least=4,
        ),
    ] = None
    max_prompt_length: Annotated[
        int | None, About("tokens of the prompt alone", aliases=("max_source_length",), at_least=1)
    ] = None
    max_completion_length: Annotated[
        int | None, About("tokens of each answer alone", aliases=("max_target_length",), at_least=1)
    ] = None
    overlong: Annotated[Literal["cut", "drop"], About("what happens to a row over a limit")] = "cut"
    chat_template: Annotated[
        str | None,
        About(
            "auto, none (strings stay as they are), chatml, or a Jinja file (default: as trained, else auto)"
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
class ColumnOptions:
    """Columns and languages (default: as the model was trained)"""

    columns: Annotated[
        dict[str, str] | None, About('which column is which, as in {"chosen": "good", "rejected": "bad"}')
    ] = None
    prompt_template: Annotated[
        str | None, About("make the prompt from columns, as in 'Q: {question}\\nA:'")
    ] = None
    prefixes: Annotated[
        dict[str, str] | None,
        About('text before the prompt, by a column\'s value, as in {"en": "Detoxify: "}'),
    ] = None
    prefix_column: Annotated[str | None, About("the column that picks the prefix (default: lang)")] = None
    src_lang: Annotated[
        str | None, About("for NLLB and M2M100, the prompt's language: a code, or a column as '{lang}'")
    ] = None
    tgt_lang: Annotated[str | None, About("the answer's language, likewise (default: the prompt's)")] = None
    language_codes: Annotated[
        dict[str, str] | None, About('the model\'s code for each such value, as in {"en": "eng_Latn"}')
    ] = None

    def check_columns(self) -> None:
        for name in self.columns or {}:
            if name not in _FIELDS:
                raise PreftuneError(
                    f"--columns has the key {quote(name)}.",
                    f"The keys are {', '.join(_FIELDS)}; the values are your columns.",
                )
        if self.prompt_template not in (None, "{prompt}") and "prompt" in (self.columns or {}):
            raise PreftuneError(
                "both --columns and --prompt_template say what the prompt is.",
                "Take prompt out of --columns, and name its column in the template.",
            )


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """Recipe"""

    config: Annotated[
        Location | None, About("a YAML file of options, or the name of a shipped recipe; flags win over it")
    ] = None


@dataclass(frozen=True, kw_only=True)
class CommonOptions(RecipeOptions, ColumnOptions, DataOptions, ModelOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_columns()
