"""All that is settled about a model before its weights are loaded."""

from dataclasses import dataclass, fields, replace
from typing import Any

from preftune.config.common import DEFAULT_LABELS, DEFAULT_TEMPLATE, CommonOptions
from preftune.config.sampling import PromptOptions, RewardOptions
from preftune.console import say
from preftune.data.processors.base import Processor, ProcessorConfig
from preftune.data.processors.framing import Framer, language_tokens
from preftune.data.processors.joined import JoinedProcessor
from preftune.data.processors.judging import JudgeProcessor
from preftune.data.processors.seq2seq import Seq2SeqProcessor
from preftune.data.processors.templates import ChatTemplate
from preftune.data.processors.vocabulary import Vocabulary
from preftune.errors import PreftuneError
from preftune.kinds import Output, Quantization, Role
from preftune.models.loading import tokenizer as tokens
from preftune.models.loading.info import ModelInfo
from preftune.models.loading.quantizing import quantization_of, stays_quantized

_DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True)
class ModelSpec:
    info: ModelInfo
    role: Role
    tokenizer: Any
    processor: Processor
    end_ids: list[int]
    """Every token that ends a completion."""
    template_ids: list[int]
    """The chat template's control tokens."""
    foreign_template: bool
    """The model does not know the template's end of turn as an end, so it was not trained on it."""
    vocabulary_size: int
    quantization: Quantization | None = None
    label: Output | None = None
    """For a classifier that is used as a reward, the output to take."""
    criteria: tuple[str, ...] = ()
    """The outputs of a new head, if it is to have several."""
    num_layers: int | None = None
    """If only the first layers are to be loaded."""

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or stays_quantized(self.info)


def make_spec(
    info: ModelInfo, role: Role, options: CommonOptions, *, forms: set[type], training: bool
) -> ModelSpec:
    tokenizer = tokens.load_tokenizer(info, options.tokenizer)
    config = _with_languages(_processor_config(info, role, options), tokenizer)
    if training and len(forms) == 1 and info.family != "decoder" and role != "judge":
        config = replace(config, trained_on_messages=list in forms)
    declared = tokens.declared_end_ids(info, tokenizer)
    template_ids: list[int] = []
    turn_ends: list[int] = []

    if info.family != "decoder":
        if options.chat_template not in (None, "auto", "none"):
            raise PreftuneError(
                f"an {info.family} takes role labels, not a chat template.", "Remove --chat_template."
            )
    else:
        # A finished reward model cannot learn new tokens; it gets role labels, as a judge does.
        can_learn = role == "policy" or (training and role == "reward")
        needs_template = list in forms and not tokenizer.chat_template and can_learn
        if options.chat_template not in (None, "auto", "none", "chatml"):
            tokens.use_template_file(tokenizer, options.chat_template)
        elif options.chat_template == "chatml" or needs_template:
            if str in forms and options.chat_template != "chatml":
                # A template that is there only for other rows must not change how the strings are tokenised.
                config = replace(config, strings_as_turns=False)
            tokens.use_chatml(tokenizer, as_end_token=config.strings_as_turns)
        if tokenizer.chat_template:
            template = ChatTemplate(tokenizer, config.chat_template_kwargs)
            template_ids, turn_ends = template.control_ids, template.end_ids[:1]
    own_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    end_ids = list(dict.fromkeys(own_end + declared + turn_ends))
    if info.family != "encoder" and not end_ids:
        raise PreftuneError(
            f"the tokenizer of {info.name} has no end token.", "Set its eos_token and save it."
        )
    if config.chat_template_kwargs and not tokenizer.chat_template:
        raise PreftuneError("--chat_template_kwargs is given, but no chat template is in use.", "Remove it.")

    if training and role == "reward" and info.family == "decoder":
        if not (tokenizer.chat_template and config.strings_as_turns):
            tokens.append_end_token(tokenizer, end_ids[0])
        tokens.ensure_distinct_pad(tokenizer, {*end_ids, *template_ids, tokenizer.bos_token_id})
    # Grow only for the tokens that we use. Some tokenizers list more than their models have.
    needed = [*template_ids, *end_ids, (tokenizer.pad_token_id or 0) if role == "reward" else 0]
    size = max(info.vocabulary_size, max(needed) + 1)
    processor = _processor(info, role, Vocabulary(tokenizer, end_ids, size), config)
    foreign = not set(turn_ends) <= set(declared)
    return ModelSpec(
        info,
        role,
        tokenizer,
        processor,
        end_ids,
        template_ids,
        foreign,
        size,
        quantization_of(info, options),
    )


def _processor(info: ModelInfo, role: Role, vocabulary: Vocabulary, config: ProcessorConfig) -> Processor:
    framer = None
    if info.family == "encoder-decoder":
        framer = Framer(vocabulary, config, tokens.decoder_start_id(info))
    if role == "judge":
        return JudgeProcessor(vocabulary, config, framer)
    if framer:
        return Seq2SeqProcessor(vocabulary, config, framer)
    return JoinedProcessor(vocabulary, config, info.family, role)


def _processor_config(info: ModelInfo, role: Role, options: CommonOptions) -> ProcessorConfig:
    """What was asked for, else how the model was trained, else the defaults."""
    limit = info.positions
    saved = (
        info.record.processor_config
        if info.record
        else ProcessorConfig(min(_DEFAULT_MAX_LENGTH, limit or _DEFAULT_MAX_LENGTH))
    )
    names = [field.name for field in fields(ProcessorConfig)]
    asked = {name: getattr(options, name) for name in names if getattr(options, name, None) is not None}
    for name in ("max_length", "max_prompt_length", "max_completion_length"):
        if limit and asked.get(name, 0) > limit:
            raise PreftuneError(
                f"--{name} is {asked[name]}, but {info.name} has only {limit} positions.",
                f"Use --{name} {limit} or less.",
            )
    # A new limit replaces all the saved ones, and a policy's parts are not a judge's.
    if options.max_length or (role == "judge") != (info.role == "judge"):
        saved = replace(saved, max_prompt_length=None, max_completion_length=None)
    if options.chat_template:
        asked["strings_as_turns"] = options.chat_template != "none"
    elif isinstance(options, PromptOptions) and options.prompt_tokens:
        asked["strings_as_turns"] = False  # an opening is continued, not answered
    if isinstance(options, PromptOptions):  # there it is a budget, and no limit on later data
        asked.pop("max_completion_length", None)
    config = replace(saved, **asked)

    if role == "judge":
        template, labels = config.judge_template or DEFAULT_TEMPLATE, config.judge_labels or DEFAULT_LABELS
        return replace(config, judge_template=template, judge_labels=list(labels), trained_on_messages=False)
    # A policy's options may hold those of the judge that rewards it.
    if (unused := asked.keys() & {"judge_template", "judge_labels"}) and not isinstance(
        options, RewardOptions
    ):
        raise PreftuneError(f"--{min(unused)} is given, but {info.name} is not a judge.", "Add --as judge.")
    return replace(config, judge_template=None, judge_labels=None)


def _with_languages(config: ProcessorConfig, tokenizer: Any) -> ProcessorConfig:
    """A tokenizer's own source language is only a default, unless it has a target language too."""
    if not language_tokens(tokenizer):
        if config.src_lang or config.tgt_lang or config.language_codes:
            raise PreftuneError(
                "languages are given, but the tokenizer has no language tokens.",
                "Remove --src_lang, --tgt_lang and --language_codes. --prefixes works with any model.",
            )
    elif not config.src_lang and getattr(tokenizer, "tgt_lang", None):
        config = replace(config, src_lang=tokenizer.src_lang, tgt_lang=config.tgt_lang or tokenizer.tgt_lang)
        say(
            "note",
            f"translating from {config.src_lang} to {config.tgt_lang}; see --src_lang and --tgt_lang",
        )
    return config
