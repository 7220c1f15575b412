"""The model card. It holds no data and no path of the machine."""

import re
from pathlib import Path
from typing import Any

import yaml

from preftune.console import count
from preftune.data.layouts.columns import Columns
from preftune.data.processors.base import ProcessorConfig
from preftune.data.processors.framing import language_tokens
from preftune.data.processors.judging import JudgeProcessor
from preftune.data.row_log import model_labelled
from preftune.data.transcripts import to_transcript
from preftune.evaluation.text import markdown_table
from preftune.methods import METHODS
from preftune.methods.base import BaseMethod
from preftune.models.loading.classes import missing_classifier
from preftune.models.loading.spec import ModelSpec
from preftune.models.parts import is_multimodal
from preftune.naming import short_name
from preftune.placeholders import Form

_EXAMPLE = {"prompt": "Name a colour.", "a": "Blue.", "b": "No."}


def model_card(
    method: BaseMethod, spec: ModelSpec, summary: dict[str, Any], columns: Columns, *, adapter: bool
) -> str:
    info, kind_of_base = spec.info, spec.quantization
    base = short_name(info.name, "model") if Path(info.name).exists() else info.name
    kind = "reward model" if method.role == "reward" else method.role
    updates = count(summary.get("updates", summary["steps"]), "update")
    raters = summary["rows"].get("model_labelled_by")
    sections = [
        _header(spec, [method.name], info.name, adapter=adapter),
        f"# {base}, trained with {_trained_with(method.name, method.loss_name)}",
        f"{'An adapter for a' if adapter else 'A'} {kind}, "
        f"trained for {updates} on {count(summary['rows']['used'], 'row')} of "
        f"`{short_name(method.data, 'data')}`."
        + (f" They are {model_labelled(raters)}." if raters else "")
        + (f" Its base was quantised: {kind_of_base}." if kind_of_base else ""),
        *(
            ["## Held-out results", summary["verdict"], markdown_table(summary["eval"])]
            if summary["eval"]
            else []
        ),
        *_use(spec, columns, adapter=adapter),
        *_surroundings(method),
    ]
    return "\n\n".join(sections) + "\n"


def exported_card(spec: ModelSpec, base_weights: str) -> str:
    """With the results from the card of the run, if it has them."""
    info, run_card = spec.info, Path(spec.info.name, "README.md")
    text = run_card.read_text(encoding="utf-8", errors="replace") if run_card.is_file() else ""
    results = re.search(r"^## Held-out results\n.*?(?=\n\n## )", text, re.MULTILINE | re.DOTALL)
    base, methods = info.weights[0], [info.record.method] if info.record else []
    merging = f"An adapter, merged into the {base_weights} weights of `{short_name(base, 'its base')}`."
    sections = [
        _header(spec, methods, base, adapter=False),
        f"# {short_name(info.name, 'A model')}"
        + (
            f", trained with {_trained_with(info.record.method, info.record.loss_function)}"
            if info.record
            else ""
        ),
        *([merging] if info.adapter else []),
        *([results[0]] if results else []),
        *_use(spec, info.record.columns if info.record else Columns(), adapter=False),
    ]
    return "\n\n".join(sections) + "\n"


def _surroundings(method: BaseMethod) -> list[str]:
    names = [
        f"`--{name}`" for name in ("system_prompt", "tools", "environment") if getattr(method, name, None)
    ]
    return [f"It was trained with {' and '.join(names)}, which this code leaves out."] if names else []


def _trained_with(method: str, loss: str | None) -> str:
    command = (
        f"`preftune {method}`" if method in (*METHODS, "export") else f"preftune and the method `{method}`"
    )
    return command + (f" and the loss function `{loss}`" if loss else "")


def _header(spec: ModelSpec, methods: list[str], base: str, *, adapter: bool) -> str:
    header = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if spec.role == "reward" else "text-generation",
        "tags": ["preftune", *methods],
        **({"base_model": base} if "/" in base and not Path(base).exists() else {}),
    }
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---"


def _use(spec: ModelSpec, columns: Columns, *, adapter: bool) -> list[str]:
    return [
        "## Use",
        f"```python\n{_usage(spec, columns, adapter)}\n```",
        "`preftune.json` says how its inputs are made: length limits, templates, prefixes and languages.",
    ]


def _usage(spec: ModelSpec, columns: Columns, adapter: bool) -> str:
    """Code that loads and calls the model without preftune."""
    reward = spec.role == "reward"
    lines = _loading(spec, adapter)
    if adapter and spec.role != "judge":  # PEFT takes these from the base model
        text = ".text_config" if is_multimodal(spec.info.config) else ""
        ends = f"model.generation_config.eos_token_id = {spec.end_ids}"
        lines.append(f"model.config{text}.pad_token_id = tokenizer.pad_token_id" if reward else ends)
    forced = []
    if languages := language_tokens(spec.tokenizer):
        source, target = _languages(spec.processor.config, languages)
        lines.append(f"tokenizer.src_lang = {source!r}")
        forced = [languages[target]]
    if isinstance(spec.processor, JudgeProcessor):
        return "\n".join([*lines, *_verdict(spec.processor, columns, forced)])
    language = "".join(f", forced_bos_token_id={index}" for index in forced)
    completion = f"tokenizer.decode(model.generate(**inputs, max_new_tokens=8{language})[0])"
    result = "model(**inputs).logits.item()" if reward else completion
    return "\n".join([*lines, f"inputs = {_inputs(spec, columns)}", f"print({result})"])


def _loading(spec: ModelSpec, adapter: bool) -> list[str]:
    kind, reward = spec.info.auto_class(spec.role), spec.role == "reward"
    made = missing_classifier(spec.info.config) if reward else None
    outputs = ", num_labels=1, ignore_mismatched_sizes=True" if adapter and reward else ""
    by_peft = adapter and not made and kind != "ImageTextToText"  # it has no loader for those
    loader = made.__name__ if made else ("AutoPeftModelFor" if by_peft else "AutoModelFor") + kind
    imports, definition = [f"from {'peft' if by_peft else 'transformers'} import {loader}"], []
    if made:
        parent, config = made.__bases__[1].__name__, made.config_class.__name__
        imports = [
            f"from transformers import {config}, {parent}",
            "from transformers.modeling_layers import GenericForSequenceClassification",
        ]
        definition = [
            f"class {loader}(GenericForSequenceClassification, {parent}):",
            f"    config_class = {config}  # transformers has no classifier for this architecture",
            "",
        ]
    loading = [f"model = {loader}.from_pretrained(folder, dtype='float32'{outputs})"]
    if adapter and not by_peft:
        imports.insert(0, "from peft import PeftConfig, PeftModel")
        loading = [
            "base = PeftConfig.from_pretrained(folder).base_model_name_or_path",
            f"model = {loader}.from_pretrained(base, dtype='float32'{outputs})",
            "if len(tokenizer) > model.get_input_embeddings().num_embeddings:",
            f"    model{'.base_model' if made else ''}.resize_token_embeddings(len(tokenizer))",
            "model = PeftModel.from_pretrained(model, folder)",
        ]
    return [
        *imports,
        "from transformers import AutoTokenizer",
        "",
        *definition,
        "folder = '.'  # this folder",
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        *loading,
    ]


def _languages(config: ProcessorConfig, known: dict[str, int]) -> list[str]:
    """Those of training or, where a column picked them, an example."""
    codes = config.language_codes
    names = (config.src_lang or "", config.tgt_lang or config.src_lang or "")
    return [
        next(code for code in (codes.get(name, name), *codes.values(), *known) if code in known)
        for name in names
    ]


def _made(columns: Columns, question: str) -> str:
    """With the first prefix, and the question in each place of the template."""
    form = Form.of(columns.prompt_template or "{prompt}")
    return next(iter(columns.prefixes.values()), "") + form.fill(lambda _: question)


def _inputs(spec: ModelSpec, columns: Columns) -> str:
    policy, config = spec.role == "policy", spec.processor.config
    messages = [
        {"role": "user", "content": _made(columns, "Name a colour.")},
        {"role": "assistant", "content": "Blue."},
    ]
    if not spec.processor.templates_strings:
        parts = (_made(columns, "The kettle is"), " hot.")
        parts = to_transcript(messages[:1], messages[1:]) if config.labels_strings else parts
        return f"tokenizer({parts[0] if policy else ''.join(parts)!r}, return_tensors='pt')"
    variables = config.chat_template_kwargs | ({"add_generation_prompt": True} if policy else {})
    arguments = "".join(f", {name}={value!r}" for name, value in variables.items())
    return f"tokenizer.apply_chat_template({messages[: 1 if policy else 2]}{arguments}, return_tensors='pt')"


def _verdict(processor: JudgeProcessor, columns: Columns, language: list[int]) -> list[str]:
    texts = _EXAMPLE | {"prompt": _made(columns, _EXAMPLE["prompt"])}
    special = ", add_special_tokens=False" if processor.templates_strings else ""
    lines = [
        f"question = {processor.form.fill(texts.__getitem__)!r}",
        f"ids = tokenizer(question{special}, return_tensors='pt').input_ids",
    ]
    if lead := processor.decoder_input(language or processor.vocabulary.opening):
        lines.append(f"logits = model(input_ids=ids, decoder_input_ids=ids.new_tensor([{lead}])).logits")
    else:
        lines.append(
            "logits = model(input_ids=ids[:, :-1]).logits  # without the label that ends the question"
        )
    return [
        *lines,
        f"print(logits[0, -1, {processor.labels}].softmax(-1)[0].item())  # that the first one is better",
    ]
