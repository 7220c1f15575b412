"""From the kind of feedback that there is to a kind that is wanted. Each rule is reported."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

from preftune.config.reading import ReadOptions
from preftune.data.examples import Demonstration, Example, Labelled, Log, Pair, Rated, Row, recast
from preftune.data.layouts.logs import LogReader
from preftune.data.layouts.recognition import Wanted
from preftune.data.layouts.shapes import Layout
from preftune.data.row_log import RowLog
from preftune.data.unpairing import taking_turns
from preftune.errors import PreftuneError

MOST_PAIRS = 10_000
_PAIRINGS = {
    "best_worst": "the best completion is paired with the worst",
    "best_next": "the best completion is paired with the next that is worse",
    "all": "every completion is paired with each that is worse",
}


class Conversion:
    def __init__(self, layout: Layout, wanted: Wanted, options: ReadOptions, row_log: RowLog) -> None:
        self._layout, self._options, self._row_log = layout, options, row_log
        self._pairing = options.pairing or ("all" if "good" in layout.required else "best_worst")
        self._log = log = layout.build if isinstance(layout.build, LogReader) else None
        kind, kinds = layout.kind, wanted.kinds
        has_scores = not log.scale.is_labels if log else {"score", "scores"} & set(layout.required)
        if options.threshold is not None and not has_scores:
            raise PreftuneError(f"--threshold is given, but {row_log.source} has no scores.", "Remove it.")
        if kind is Rated:
            kind = Pair if options.threshold is None else Labelled
        elif log:
            kind = self._kind_of(log, wanted)
        self._midway = kind
        self.kind = kind if kind in kinds else next(k for k in (Pair, Labelled, Demonstration) if k in kinds)
        if options.pairing and (layout.kind is Pair or Pair not in (kind, self.kind)):
            row_log.remark("note", f"--pairing has no effect on {row_log.source}, as no pairs are made of it")

    def _kind_of(self, log: LogReader, wanted: Wanted) -> type[Example]:
        """A log can be made into any kind directly. Unless one is asked for, that which keeps the most."""
        kinds = wanted.kinds
        if kinds[0] is Example:
            return Example
        if wanted.row_by_row or (kinds[0] is Demonstration and not log.has_feedback):
            return Demonstration
        has_labels = log.scale.is_labels or self._options.threshold is not None
        if (
            kinds[0] is not Pair
            and log.is_rated
            and not has_labels
            and not log.has_edits
            and Pair not in kinds
        ):
            raise PreftuneError(
                f"the replies in {self._row_log.source} have scores, and nothing says which are good.",
                "Give --threshold the lowest score that is good.",
            )
        if kinds[0] is Pair and (Labelled not in kinds or log.prefers_pairs or not has_labels):
            return Pair
        return Labelled if has_labels or Pair not in kinds else Pair

    def __call__(self, examples: Iterable[Example]) -> Iterable[Example]:
        if self._log:
            examples = self._of_logs(self._log, examples)
        elif self._layout.kind is Rated and self._midway is Labelled:
            examples = self._by_threshold(examples)
        elif self._layout.kind is Rated:
            examples = (
                self._across_rows(examples) if self._layout.one_completion_a_row else self._paired(examples)
            )
        if self.kind is self._midway:
            return examples
        if self.kind is Demonstration:
            return self._best(examples)
        return self._across_rows(examples) if self.kind is Pair else self._unpaired(examples)

    def _rule(self, text: str) -> None:
        self._row_log.remark("converting", text)

    def _several(self, made: list[Example], noun: str) -> list[Example]:
        """Of one row. Each gets a place of its own, so that each can be counted and named."""
        self._row_log.added += len(made) - 1
        if len(made) == 1:
            return made
        return [
            replace(example, row=Row(example.row.values, f"{example.row.where} ({noun} {number})"))
            for number, example in enumerate(made, 1)
        ]

    def _of_logs(self, reader: LogReader, examples: Iterable[Example]) -> Iterator[Example]:
        logs = (log for log in examples if isinstance(log, Log))
        if self._midway is Example:
            yield from (recast(Example, log) for log in logs)
            return
        if self._midway is Demonstration:
            scope = "completion" if reader.has_feedback else "conversation"
            yield from (recast(Demonstration, log, completion=log.completion, scope=scope) for log in logs)
            return
        threshold = 1 if reader.scale.is_labels else self._options.threshold
        if reader.has_edits or reader.has_branches:
            self._rule(
                "an edit is better than its original, and a reply that was kept than one that was regenerated"
            )
        if reader.is_rated and not reader.scale.is_labels and threshold is not None:
            self._rule(f"a completion is good if its score is at least {threshold:g}")
        unpaired: list[Example] = []
        paired = 0
        for log in logs:
            labelled = [] if threshold is None else [_labelled(rated, threshold) for rated in log.ratings]
            if reader.scale.is_labels:
                labelled = [replace(own, score=None) for own in labelled]
            rated: Sequence[Example] = labelled or log.ratings
            if self._midway is Pair:
                in_pairs = [(pair.prompt, text) for pair in log.pairs for text in pair.completions]
                made = [*log.pairs, *(own for own in rated if (own.prompt, *own.completions) not in in_pairs)]
            else:
                made = _with_sides(labelled, log.pairs)
            if not made:
                self._row_log.drop(log.row, "no_threshold" if log.ratings else "unrated")
            for example in self._several(made, "reply") if made else ():
                if self._midway is Pair and not isinstance(example, Pair):
                    unpaired.append(example)
                else:
                    paired += 1
                    yield example
        if unpaired:
            yield from self._across_rows(unpaired, labelled=threshold is not None, required=not paired)

    def _by_threshold(self, examples: Iterable[Example]) -> Iterator[Example]:
        threshold = self._options.threshold
        assert threshold is not None
        self._rule(f"a completion is good if its score is at least {threshold:g}")
        for rated in examples:
            assert isinstance(rated, Rated)
            scored = zip(rated.completions, rated.scores, strict=True)
            made = [
                recast(Labelled, rated, completion=text, good=score >= threshold, score=score - threshold)
                for text, score in scored
            ]
            yield from self._several([*made], "completion")

    def _paired(self, examples: Iterable[Example]) -> Iterator[Example]:
        for rated in examples:
            assert isinstance(rated, Rated)
            if len(rated.scores) > 2:
                self._rule(f"of several, {_PAIRINGS[self._pairing]}; see --pairing")
            _require_few_pairs(rated.scores, self._pairing, rated.row)
            made: list[Example] = [
                recast(Pair, rated, chosen=rated.completions[better], rejected=rated.completions[worse])
                for better, worse in matches_among(rated.scores, self._pairing)
            ]
            if made:
                yield from self._several(made, "pair")
            else:
                self._row_log.drop(rated.row, "tie" if len(rated.scores) > 1 else "unmatched")

    def _across_rows(
        self, examples: Iterable[Example], *, labelled: bool = False, required: bool = True
    ) -> Iterator[Example]:
        """This holds all rows in memory, since a prompt's completions may be anywhere."""
        labelled = labelled or self._midway is Labelled
        in_turns = labelled and self._pairing != "all"
        rule = "good and bad completions are matched up, the rarer taking turns" if in_turns else ""
        self._rule(f"among the rows with one prompt, {rule or _PAIRINGS[self._pairing]}; see --pairing")
        groups: dict[tuple[str, ...], dict[str, list[Example]]] = defaultdict(lambda: defaultdict(list))
        for example in examples:
            # A blank prompt is more likely a merged cell than one question.
            prompt = str(example.prompt) if example.prompt else example.row.where
            groups[prompt, str(example.tools), example.stratum][str(example.completions)].append(example)
        made = 0
        for group in groups.values():
            completions = list(group.values())
            if any(len(same) > 1 for same in completions):
                self._rule(
                    "a completion that was rated more than once gets its mean score, or its majority's label"
                )
            scores = [_consensus(same) for same in completions]
            _require_few_pairs(scores, self._pairing, completions[0][0].row)
            matches = taking_turns(scores) if in_turns else matches_among(scores, self._pairing)
            used = {place for match in matches for place in match}
            reason = "tie" if len(completions) > 1 and not matches and not labelled else "unmatched"
            for example in (e for place, same in enumerate(completions) if place not in used for e in same):
                self._row_log.drop(example.row, reason)
            self._row_log.added += len(matches) - sum(len(completions[place]) for place in used)
            made += len(matches)
            yield from (_pair_of(completions[better][0], completions[worse][0]) for better, worse in matches)
        if groups and not made and required:
            raise PreftuneError(
                f"{self._row_log.source} has no prompt with both a better and a worse completion to pair.",
                "Train on the completions one by one, with `preftune kto` or `preftune reward --pointwise`"
                + ("." if labelled else " and a --threshold for the lowest score that is good."),
            )

    def _unpaired(self, pairs: Iterable[Example]) -> Iterator[Example]:
        self._rule("a pair's chosen completion is good, and its rejected completion is bad")
        for pair in pairs:
            sides = zip(pair.completions, (True, False), strict=True)
            made = [recast(Labelled, pair, completion=text, good=good) for text, good in sides]
            yield from self._several([*made], "completion")

    def _best(self, examples: Iterable[Example]) -> Iterator[Example]:
        self._rule(f"only the {'good' if self._midway is Labelled else 'chosen'} completions are kept")
        for example in examples:
            if isinstance(example, Labelled) and not example.good:
                self._row_log.drop(example.row, "bad_label")
            else:
                yield recast(Demonstration, example, completion=example.completions[0])


def matches_among(scores: Sequence[float], pairing: str) -> list[tuple[int, int]]:
    """The places of a better and a worse score."""
    order = sorted(range(len(scores)), key=lambda place: -scores[place])
    if pairing == "all":
        falling = [-scores[place] for place in order]
        return [(a, b) for a in order for b in order[bisect_right(falling, -scores[a]) :]]
    worse = [place for place in order if scores[place] < scores[order[0]]]
    return [(order[0], worse[-1 if pairing == "best_worst" else 0])] if worse else []


def _require_few_pairs(scores: Sequence[float], pairing: str, row: Row) -> None:
    pairs = (len(scores) ** 2 - sum(size**2 for size in Counter(scores).values())) // 2
    if pairing == "all" and pairs > MOST_PAIRS:
        raise PreftuneError(
            f"{row.where}: its prompt has {len(scores):,} completions, which would make {pairs:,} pairs. "
            f"The limit is {MOST_PAIRS:,} for one prompt.",
            "Pass --pairing best_worst, or keep fewer completions.",
        )


def _labelled(rated: Rated, threshold: float) -> Labelled:
    above = rated.scores[0] - threshold
    return recast(Labelled, rated, completion=rated.completions[0], good=above >= 0, score=above)


def _with_sides(labelled: Sequence[Example], pairs: Sequence[Pair]) -> list[Example]:
    """Of a pair, a side that has no rating of its own is good if it is chosen, and else bad."""
    made = list(labelled)
    for pair in pairs:
        for text, good in zip(pair.completions, (True, False), strict=True):
            if not any((own.prompt, own.completions) == (pair.prompt, (text,)) for own in made):
                made.append(recast(Labelled, pair, completion=text, good=good))
    return made


def _consensus(same: list[Example]) -> float:
    """Of labels, 1 or 0; ½ if they are evenly split."""
    if labels := [example.good for example in same if isinstance(example, Labelled)]:
        return median(map(float, labels))
    return fmean(example.scores[0] for example in same if isinstance(example, Rated))


def _pair_of(better: Example, worse: Example) -> Pair:
    row = Row(better.row.values, f"{better.row.where} and {worse.row.where.rpartition(', ')[2]}")
    completions = {"chosen": better.completions[0], "rejected": worse.completions[0]}
    return recast(Pair, better, row=row, unfinished=(*better.unfinished, *worse.unfinished), **completions)
