"""What looks wrong with some examples, found in one pass and a few numbers for each."""

import json
import random
from array import array
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from preftune.console import count
from preftune.data.examples import Example, Labelled, Pair, Text
from preftune.data.processors.base import calls_tools
from preftune.data.transcripts import last_completion
from preftune.kinds import Metrics

MOST_PLACES = 1000
REMARKS = {
    "duplicates": "the same as an earlier row",
    "reversed": "also there with the opposite verdict",
    "empty_answers": "a completion is empty",
}


def listing(places: list[str]) -> Metrics:
    return {"count": len(places), "where": places[:MOST_PLACES]}


def _number(text: Text) -> int:
    spelt = text.strip() if isinstance(text, str) else json.dumps(text, sort_keys=True)
    return xxh3_64_intdigest(spelt.encode()) >> 1 if spelt else 0


class Reservoir:
    """A random sample of the pairs or labelled completions that pass, without holding the others."""

    def __init__(self, size: int) -> None:
        self._size, self._kept, self._random = size, list[tuple[int, Example]](), random.Random(0)

    def watching(self, examples: Iterable[Example]) -> Iterator[Example]:
        for number, example in enumerate(examples):
            place = number if number < self._size else self._random.randint(0, number)
            if place < self._size and isinstance(example, Pair | Labelled):
                self._kept[place : place + 1] = [(number, example)]
            yield example

    @property
    def examples(self) -> list[Example]:
        return [example for _, example in sorted(self._kept, key=lambda kept: kept[0])]


class Findings:
    def __init__(self) -> None:
        self.forms: set[type] = set()
        self._places: list[str] = []
        self._prompts, self._contents, self._opposites = array("q"), array("q"), array("q")
        self._empty: list[str] = []
        self._pairs = self._longer = 0
        self._good = array("b")

    def watching(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._see(example)
            yield example

    def _see(self, example: Example) -> None:
        where, prompt, completions = (
            example.row.where,
            _number(example.prompt),
            [*map(_number, example.completions)],
        )
        lengths = [len(last_completion(example.prompt, completion)) for completion in example.completions]
        content = opposite = hash((prompt, *completions))
        if isinstance(example, Pair):
            opposite = hash((prompt, *completions[::-1]))
            self._pairs, self._longer = self._pairs + 1, self._longer + (lengths[0] > lengths[1])
        elif isinstance(example, Labelled):
            content, opposite = (hash((content, good)) for good in (example.good, not example.good))
            self._good.append(example.good)
        if any(
            not size and not calls_tools(text)
            for size, text in zip(lengths, example.completions, strict=True)
        ):
            self._empty.append(where)
        self.forms.add(type(example.prompt))
        self._places.append(where)
        self._prompts.append(prompt)
        self._contents.append(content)
        self._opposites.append(opposite)

    @property
    def prompts(self) -> NDArray[np.int64]:
        """A hash of each prompt, or 0 where there is none."""
        return np.asarray(self._prompts)

    @property
    def contents(self) -> NDArray[np.int64]:
        """A hash of each prompt with its completions and verdict."""
        return np.asarray(self._contents)

    def sharing_prompts_with(self, other: NDArray[np.int64]) -> list[str]:
        return self._where(shared_prompts(self.prompts, other))

    def pairs_among_labelled(self) -> int:
        """How many the good and the bad completions of each prompt make, with the rarer taking turns."""
        contents, good = self.contents, np.asarray(self._good, dtype=bool)
        _, first, votes = np.unique(contents, return_index=True, return_counts=True)
        against = np.sort(np.asarray(self._opposites))
        opposed = np.searchsorted(against, contents[first], "right") - np.searchsorted(
            against, contents[first]
        )
        first = first[(votes > opposed) & (self.prompts[first] != 0)]
        prompt = np.unique(self.prompts[first], return_inverse=True)[1]
        sides = np.stack([np.bincount(prompt, good[first] == side) for side in (True, False)])
        return int((sides.max(axis=0) * sides.all(axis=0)).sum())

    def metrics(self) -> Metrics:
        contents, opposites = self.contents, np.asarray(self._opposites)
        repeated = np.ones(len(contents), dtype=bool)
        repeated[np.unique(contents, return_index=True)[1]] = False
        metrics: Metrics = {
            "prompts": int(np.count_nonzero(np.unique(self.prompts))),
            "duplicates": listing(self._where(repeated)),
            "reversed": listing(self._where(np.isin(opposites, contents) & (opposites != contents))),
            "empty_answers": listing(self._empty),
        }
        if self._pairs:
            metrics["length_baseline"] = self._longer / self._pairs
        if self._good:
            metrics["labels"] = {"good": self._good.count(True), "bad": self._good.count(False)}
        return metrics

    def _where(self, marked: NDArray[np.bool_]) -> list[str]:
        return [self._places[index] for index in np.flatnonzero(marked)]


def shared_prompts(own: NDArray[np.int64], other: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.isin(own, other) & (own != 0)


def in_short(metrics: Metrics) -> str:
    """What the row log of a run does not go on to say."""
    parts = [
        f"{count(found['count'], 'row')} {REMARKS[name]} (first: {found['where'][0]})"
        for name in ("duplicates", "reversed")
        if (found := metrics[name])["count"]
    ]
    if "length_baseline" in metrics:
        parts.insert(
            0, f"the longer completion is the chosen one in {metrics['length_baseline']:.0%} of the pairs"
        )
    return "\n".join(parts)
