"""What a policy generates, beside the reference completions: chrF, and how often it only copies its input."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import attrgetter, itemgetter
from os.path import commonprefix
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from preftune.config.sampling import GenerationEvalOptions
from preftune.console import count, say
from preftune.data.cells import column_value
from preftune.data.examples import Example, Labelled, content_of, recast
from preftune.data.layouts.columns import Columns
from preftune.data.lazy import mapped, taken
from preftune.data.processors.prompts import require_room
from preftune.data.references import first_completion
from preftune.data.spill import kept_like
from preftune.data.transcripts import prompt_turns
from preftune.data.trees import Item
from preftune.errors import BadRow, PreftuneError
from preftune.evaluation.intervals import Estimate, units_of
from preftune.generation.generator import Generator, Sample, Sampler, SamplingParams
from preftune.kinds import Metrics
from preftune.models.loading.spec import ModelSpec
from preftune.placeholders import Form

_HEADROOM = 1.5


class Prediction(NamedTuple):
    sample: Sample
    references: list[str]
    source: str
    """The prompt without the instruction around it."""

    def as_dict(self) -> dict[str, Any]:
        return self.sample.as_dict() | {"reference": self.references[0]}


class GenerationEval:
    """Each prompt is asked once, and all its chosen or good completions are its references."""

    def __init__(
        self,
        items: Sequence[Item],
        spec: ModelSpec,
        columns: Columns,
        options: GenerationEvalOptions,
        *,
        most: int | None = None,
        highest_budget: int | None = None,
    ) -> None:
        """`most` is for the check against the start, which takes the first prompts alone.

        That takes empty prompts too, and of a single prompt a sample for each row.
        """
        temperature = options.generation_temperature
        by_prompt, languages = defaultdict(list), spec.processor.config.language_columns
        for place, item in enumerate(items):
            example = item.example
            if (example.prompt or most) and (not isinstance(example, Labelled) or example.good):
                asked = [
                    example.prompt,
                    example.tools,
                    *(column_value(example.row, name) for name in languages),
                ]
                by_prompt[xxh3_128_digest(str(asked).encode())].append(place)
        places = list(by_prompt.values())
        self._params = SamplingParams(temperature, num_beams=options.num_beams)
        if most and len(places) == 1 and len(places[0]) > 1:
            places, self._params = [[place] for place in places[0]], SamplingParams(temperature or 1)
        groups = mapped(partial(taken, items), places[:most])
        self._spec, self._columns = spec, columns
        self._budget = options.max_new_tokens or _budget(groups, spec, highest_budget)
        require_room(self._budget, spec.processor)
        self._truncated = 0
        self._questions = kept_like(items, self._with_references(groups))
        self.prompts: Sequence[Item] = mapped(itemgetter(0), self._questions)
        self.reference_ids: Sequence[list[int]] = mapped(itemgetter(2), self._questions)
        """For each prompt, one of its references, as far as the budget goes."""
        self._unasked = len(groups) - len(self.prompts)

    def _with_references(
        self, groups: Sequence[Sequence[Item]]
    ) -> Iterator[tuple[Item, list[str], list[int]]]:
        for group in groups:
            question, notes = recast(Example, group[0].example), set[str]()
            references = [
                first_completion(question.prompt, item.example.completions[0]).strip() for item in group
            ]
            with suppress(BadRow):
                prompt = self._spec.processor.encode_one(question, notes, self._budget)
                self._truncated += "prompt_cut" in notes
                branch = group[0].tree.branches[0]
                yield prompt, references, branch.ids[branch.scored][: self._budget].tolist()

    def report_prompts(self, *, required: bool) -> None:
        """Some prompts can be scored with a completion but not generated from, such as half a turn."""
        if required and not self.prompts:
            raise PreftuneError(
                "no row has both a prompt to generate from and a good completion.",
                "Remove --predict_with_generate.",
            )
        if self._truncated:
            say(
                "note",
                f"for chrF, {count(self._truncated, 'prompt')} had to be truncated, to leave "
                f"{self._budget} tokens for a completion",
            )
        if self._unasked:
            say(
                "note",
                f"chrF leaves out {count(self._unasked, 'prompt')} that the model cannot generate from",
            )

    def run(self, sampler: Sampler, most: int | None = None) -> Sequence[Prediction]:
        if not (prompts := taken(self.prompts, range(len(self.prompts))[:most])):
            return []
        generator = Generator(sampler, self._spec, self._params, 0, range(self._budget, self._budget + 1))
        samples = generator.stream(prompts, range(len(prompts)), 1, "generating")
        sources = source_texts(mapped(attrgetter("example"), self.prompts), self._columns)
        return kept_like(
            self._questions, map(Prediction, samples, map(itemgetter(1), self._questions), sources)
        )


def _budget(groups: Sequence[Sequence[Item]], spec: ModelSpec, highest: int | None) -> int:
    """The same for all prompts, so that none gives away the length of its reference."""
    processor = spec.processor
    room = processor.config.max_length // 2 if spec.info.family == "decoder" else processor.longest_completion
    longest = max((item.tree.completion_lengths[0] for group in groups for item in group), default=1)
    return min(math.ceil(_HEADROOM * longest), room, highest or room)


def chrf_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """chrF (Popović 2015) is sacrebleu's, from 0 to 100."""
    if not predictions:
        return {}
    from sacrebleu.metrics import CHRF

    # Its corpus score is one of summed counts, but `corpus_score` would hold every reference's n-grams.
    chrf, counts, copy_counts, scores = CHRF(), 0, 0, []
    for own in predictions:
        references = [[reference] for reference in own.references]
        generated, copied = (
            np.array(chrf._extract_corpus_statistics([text], references)[0])
            for text in (own.sample.plain.strip(), own.source)
        )
        counts, copy_counts = counts + generated, copy_counts + copied
        scores.append(chrf._compute_f_score(generated.tolist()))
    each, examples = Estimate.mean(scores), mapped(lambda own: own.sample.example, predictions)
    return {
        "written": len(predictions),
        "chrf": chrf._compute_f_score(np.asarray(counts).tolist()),
        "sentence_chrf": each.value,
        "sentence_chrf_interval": each.interval(units_of(examples)),
        "copy_chrf": chrf._compute_f_score(np.asarray(copy_counts).tolist()),
        "copy_rate": fmean(map(_is_a_copy, predictions)),
        "cut_share": fmean(not p.sample.completion.finished for p in predictions),
    }


def _is_a_copy(prediction: Prediction) -> bool:
    """But for letter case, spaces and punctuation; with the instruction or without."""
    completion, *inputs = (
        re.sub(r"[\W_]+", "", text.casefold())
        for text in (prediction.sample.plain, prediction.source, _last_question(prediction.sample.example))
    )
    return bool(completion) and completion in inputs


def source_texts(examples: Sequence[Example], columns: Columns) -> Sequence[str]:
    """Without the prefix, the template's ends, and any other words that all begin or end with."""
    prefixes = sorted(columns.prefixes.values(), key=len, reverse=True)
    fixed = Form.of(columns.prompt_template).texts if columns.prompt_template else [""]

    def bare(example: Example) -> str:
        text = _last_question(example)
        text = text.removeprefix(next(filter(text.startswith, prefixes), ""))
        return text.removeprefix(fixed[0]).removesuffix(fixed[-1])

    def shared(lists: Iterator[list[str]]) -> int:
        return len("".join(reduce(lambda one, other: list(commonprefix([one, other])), lists)))

    texts = mapped(bare, examples)
    if all(map(texts[0].__eq__, texts)):
        return texts
    start = shared(re.split(r"(?<=\s)", text) for text in texts)
    end = shared(re.split(r"(?=\s)", text[start:])[::-1] for text in texts)
    return mapped(lambda text: text[start : len(text) - end], texts)


def _last_question(example: Example) -> str:
    prompt = example.prompt
    if not isinstance(prompt, str):
        return next((content_of(turn) for turn in reversed(prompt) if turn["role"] == "user"), "")
    asked = [turn for turn in prompt_turns(prompt) if turn.role == "user"]
    return prompt[asked[-1].content_start : asked[-1].end].strip() if asked else prompt
