"""A model that stays loaded, and takes one prompt at a time: what `preftune.load` returns."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import combinations, count, islice
from statistics import fmean
from typing import Any, NamedTuple

import torch

from preftune.config.serving import LoadOptions
from preftune.console import quote, say
from preftune.data.examples import Demonstration, Example, Pair, Row, Text, as_completion, recast
from preftune.data.layouts.columns import Columns
from preftune.data.messages import read_text, with_system_prompt
from preftune.data.processors.prompts import require_room
from preftune.data.tools import read_tools
from preftune.data.trees import Item
from preftune.errors import BadRow, PreftuneError
from preftune.evaluation.evaluator import spec_of
from preftune.generation.generator import Completion, Generator, Sample, SamplingParams
from preftune.generation.local_sampler import make_local_sampler
from preftune.models.loading.info import quiet_libraries
from preftune.models.loading.locating import locate_model
from preftune.models.loading.spec import ModelSpec
from preftune.models.scoring.choice import load_scorer
from preftune.models.scoring.scorer import require_finite, score_trees

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Example
"""A string, a list of messages, or the columns from which the model's prompts are made."""

_DEFAULT_BUDGET = 512
_LONGEST_NAME = 200
_TRUNCATIONS = {"prompt_cut", "answer_cut"}


def spec_to_load(options: LoadOptions) -> ModelSpec:
    return spec_of(locate_model(options), options.for_the_spec())


def load_model(options: LoadOptions) -> "LoadedScorer | LoadedPolicy":
    spec = spec_to_load(options)
    with quiet_libraries():
        return (LoadedPolicy if spec.role == "policy" else LoadedScorer)(spec, options)


class Loaded:
    def __init__(self, spec: ModelSpec, options: LoadOptions) -> None:
        self.spec, self._scorer = spec, load_scorer(spec.info, spec, options)
        self.columns = spec.info.record.columns if spec.info.record else Columns()
        self._refuses_overlong, self._has_warned = options.overlong == "drop", False
        self._lock = threading.RLock()  # neither the tokenizer nor the fast path can serve two threads

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spec.info.name!r})"

    @property
    def model(self) -> Any:
        return self._scorer.model

    def _example(self, prompt: Prompt, *, as_given: bool = False) -> Example:
        """With the template and the prefix of its training, unless it has them already."""
        if isinstance(prompt, Example):
            return prompt
        columns = Columns() if as_given else self.columns
        if isinstance(prompt, Mapping) and "role" not in prompt:
            values = dict(prompt)
        elif columns.makes_prompt and not columns.only_column:
            names = {
                *columns.prompt_columns,
                *([] if columns.prompt_template else [columns.column_of("prompt")]),
            }
            raise BadRow(
                f"this model's prompts are made of the columns {quote(sorted(names))}.", "Pass a dict of them"
            )
        else:
            values = {columns.only_column or "prompt": prompt}
        if any(len(str(name)) > _LONGEST_NAME for name in values):  # names are cached
            raise BadRow(f"a column's name is over {_LONGEST_NAME} characters long.", "Shorten it")
        row = Row(values, "the prompt")
        if values.get("prompt") is None and columns.prompt(row) is None:
            raise BadRow("there is no prompt.", "Give one")
        given, tools = read_text("prompt", values.get("prompt") or ""), read_tools(values.get("tools"))
        return columns.remade(Example(row=row, prompt=given, tools=tools))

    def _encode(self, example: Example, budget: int = 0) -> tuple[Item, bool]:
        """And whether it had to be truncated."""
        notes: set[str] = set()
        item, limit = (
            self.spec.processor.encode_one(example, notes, budget),
            self.spec.processor.config.max_length,
        )
        truncated = bool(notes & _TRUNCATIONS)
        if truncated and self._refuses_overlong:
            raise BadRow(
                f"the text is over the limit of {limit:,} tokens.", "Shorten it, or raise --max_length"
            )
        if truncated and not self._has_warned:
            self._has_warned = True
            say(
                "warning",
                f"a text was truncated to fit {limit:,} tokens, and later ones will be; see --max_length",
            )
        return item, truncated


class ScoreRequest(NamedTuple):
    items: list[Item]
    completions: int
    truncated: bool


class LoadedScorer(Loaded):
    """A reward model or a judge."""

    def __init__(self, spec: ModelSpec, options: LoadOptions) -> None:
        super().__init__(spec, options)
        self._patches = ExitStack()
        self._patches.enter_context(self._scorer.patched())  # for good, since it visits every module

    def score(self, prompt: Prompt, completions: Sequence[Any]) -> list[float]:
        """A reward for each completion. A judge gives each one's mean chance of beating the others."""
        with self._lock, _as_one_message():
            return self.score_together([self.prepare(prompt, completions)])[0]

    def prepare(self, prompt: Prompt, completions: Sequence[Any], *, as_given: bool = False) -> ScoreRequest:
        if isinstance(completions, str | Mapping):
            raise BadRow("completions is not a list.", "Put it in one")
        example = self._example(prompt, as_given=as_given)
        texts = [self._in_its_form(example.prompt, own, place) for place, own in enumerate(completions)]
        examples: Sequence[Example]
        if self.spec.role == "reward":
            examples = [recast(Demonstration, example, completion=text) for text in texts]
        elif len(texts) == 1:
            raise BadRow("a judge compares completions, and there is only one.", "Give two or more")
        else:
            examples = [recast(Pair, example, chosen=a, rejected=b) for a, b in combinations(texts, 2)]
        with self._lock:
            encoded = [*map(self._encode, examples)]
        return ScoreRequest([item for item, _ in encoded], len(texts), any(cut for _, cut in encoded))

    def score_together(self, requests: Sequence[ScoreRequest]) -> list[list[float]]:
        """In shared micro-batches, in which the completions to one prompt share its tokens."""
        if not (items := [item for request in requests for item in request.items]):
            return [[] for _ in requests]
        with self._lock, torch.inference_mode():
            scores = score_trees(self._scorer, [tree for item in items for tree in item.trees])
        require_finite(scores := scores.view(len(items), -1), items)
        if self.spec.role == "reward":
            rewards = iter(scores[:, 0].tolist())
            return [list(islice(rewards, request.completions)) for request in requests]
        chances = iter(scores[:, ::2].exp().mean(1).tolist())  # over both orders
        return [_mean_chances(request.completions, chances) for request in requests]

    def _in_its_form(self, prompt: Text, completion: Any, place: int) -> Text:
        text = read_text(f"completions[{place}]", completion)
        if text == []:
            raise BadRow(f"completions[{place}] has no message.", "Give it one")
        if isinstance(prompt, str) and not isinstance(text, str):
            raise BadRow(
                f"completions[{place}] is messages, but the prompt is text.", "Give both as messages"
            )
        return as_completion(prompt, text) if isinstance(text, str) else text


class LoadedPolicy(Loaded):
    def __init__(self, spec: ModelSpec, options: LoadOptions) -> None:
        super().__init__(spec, options)
        self._sampler, self._calls = make_local_sampler(self._scorer, spec), count()

    def generate(
        self,
        prompt: Prompt,
        *,
        system_prompt: str | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Completion:
        """One completion: a string with `finished` and `ids`. It is greedy unless given a temperature.

        `on_text` is called with the text so far, after each token.
        """
        processor = self.spec.processor
        budget = (
            min(_DEFAULT_BUDGET, processor.config.max_length // 2)
            if max_new_tokens is None
            else max_new_tokens
        )
        if budget < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise PreftuneError(
                f"max_new_tokens is {budget}, temperature {temperature} and top_p {top_p}.",
                "Give at least 1, at least 0, and a number above 0 and at most 1.",
            )
        require_room(budget, processor)
        with self._lock, _as_one_message():
            item, _ = self._encode(with_system_prompt(self._example(prompt), system_prompt), budget)

            def watch(ids: list[int]) -> None:
                # A character may take several tokens, and is not shown until it is whole.
                if on_text:
                    on_text(Sample.of(item, processor, ids).completion.rstrip("\ufffd"))

            sampler = replace(self._sampler, watch=watch if on_text else None)
            params, drawn = (
                SamplingParams(temperature, top_p=top_p),
                next(self._calls) if seed is None else seed,
            )
            generator = Generator(sampler, self.spec, params, drawn, range(budget, budget + 1))
            return generator.generate([item], [0], 0, 1)[0].completion

    def example(self, prompt: Prompt) -> Example:
        with _as_one_message():
            return self._example(prompt)

    @property
    def holds_conversations(self) -> bool:
        return self.spec.processor.templates_strings or self.spec.processor.config.labels_strings


def _mean_chances(completions: int, chances: Iterator[float]) -> list[float]:
    results: list[list[float]] = [[] for _ in range(completions)]
    for (first, second), chance in zip(combinations(range(completions), 2), chances, strict=False):
        results[first].append(chance)
        results[second].append(1 - chance)
    return [*map(fmean, results)]


@contextmanager
def _as_one_message() -> Iterator[None]:
    """A bad row's remedy has no full stop, since the row log goes on with it."""
    try:
        yield
    except BadRow as error:
        raise PreftuneError(error.problem, f"{error.remedy}.") from None
