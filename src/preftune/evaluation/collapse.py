"""Whether a policy's completions have degenerated, beside those of another policy to the same prompts."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import chardet

from preftune.console import excerpt
from preftune.evaluation.intervals import Units, count_of, gain_interval, units_of
from preftune.evaluation.text import FAULTS
from preftune.generation.generator import Sample
from preftune.kinds import Metrics

_RISE = 0.3
"""In the share of completions that have a fault."""
_REPETITIVE = 0.5
_PADDING = re.compile(r"(\s{8}|([^\w\s])(\s?\2){7}\s*)\Z")
_FEWEST_LETTERS, _MOST_CHARACTERS = 20, 500
_USUAL_LANGUAGE = 0.05


def units_of_matches(own: Sequence[Sample], baselines: Sequence[Sample]) -> Units:
    texts = [f"{one.plain}\n{other.plain}" for one, other in zip(own, baselines, strict=True)]
    return units_of([sample.example for sample in own], texts)


def describe_faults(
    own: Sequence[Sample], baselines: Sequence[Sample], units: Units, references: Sequence[Sample] = ()
) -> Metrics:
    """`collapse` lists the faults that are clearly more common than in the baseline's and in the data's.

    So a policy that was taught long completions, or another language, has not collapsed for giving them.
    """
    wanted = [sample.plain for sample in references] or [
        text
        for sample in own
        for text in (excerpt(sample.example.prompt, _MOST_CHARACTERS), *sample.example.row.values.values())
        if isinstance(text, str)
    ]
    languages = _usual_languages(wanted) | _usual_languages([sample.plain for sample in baselines])
    faults, earlier, in_the_data = (
        [_faults(sample, languages) for sample in side] for side in (own, baselines, references)
    )
    if references:  # without them, one answer may well be right for most prompts
        for side, found in ((own, faults), (baselines, earlier)):
            for place in _places_of_the_commonest(side, references):
                found[place].add("identical")
    metrics: Metrics = {
        "n": len(own),
        "clusters": count_of(units),
        "unchanged": fmean(a.as_its_prompt == b.as_its_prompt for a, b in zip(own, baselines, strict=True)),
        "collapse": [],
    }
    for name in FAULTS:
        now, before, given = ([name in found for found in side] for side in (faults, earlier, in_the_data))
        metrics |= {name: fmean(now), f"baseline_{name}": fmean(before)}
        usual = max(fmean(before), fmean(given or [0]))
        if fmean(now) >= usual + _RISE and gain_interval(now, before, units)[0] > 0:
            metrics["collapse"].append(name)
    return metrics


def _faults(sample: Sample, languages: set[str]) -> set[str]:
    text, completion, language = sample.plain, sample.completion, _language(sample.plain)
    found = {
        "empty": not text.strip(),
        "repetitive": sample.repetition >= _REPETITIVE,
        "padded": bool(_PADDING.search(text[-_MOST_CHARACTERS:]))
        or len(completion.ids) - len(sample.content_ids) - len(sample.turn_ids) >= 7,
        "unfinished": not completion.finished,
        "other_language": bool(language and languages and language not in languages),
    }
    return {name for name in found if found[name]}


def _places_of_the_commonest(samples: Sequence[Sample], references: Sequence[Sample]) -> list[int]:
    """Of the text that is repeated most often, unless the data has it too."""
    texts = [sample.plain.strip() for sample in samples]
    ((commonest, times),) = Counter(texts).most_common(1)
    if times == 1 or any(reference.plain.strip() == commonest for reference in references):
        return []
    return [place for place, text in enumerate(texts) if text == commonest]


def _usual_languages(texts: Sequence[str]) -> set[str]:
    counts = Counter(filter(None, map(_language, texts)))
    return {language for language, times in counts.items() if times >= _USUAL_LANGUAGE * counts.total()}


def _language(text: str) -> str | None:
    """A guess, wrong for about one short sentence in 15, which is far less than a collapse takes."""
    start = text[:_MOST_CHARACTERS]
    if sum(map(str.isalpha, start)) < _FEWEST_LETTERS:
        return None
    return chardet.detect(start.encode(errors="replace"), include_encodings=["utf-8"])["language"]
