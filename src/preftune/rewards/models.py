"""A trained model as a reward. It gets text, which is processed as in its own training."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from preftune.config.common import JudgeOptions
from preftune.config.sampling import RewardOptions, listed
from preftune.console import count, quote, say
from preftune.data.examples import Demonstration, Example, as_completion, name_rows, recast
from preftune.data.fields import finite_number
from preftune.data.layouts.columns import Columns
from preftune.data.row_log import NOTES, RowLog
from preftune.data.trees import Item
from preftune.errors import BadRow, PreftuneError, RewardFailed
from preftune.generation.generator import Sample
from preftune.kinds import Output, Role
from preftune.models.loading.info import ModelInfo, require_role
from preftune.models.loading.locating import locate
from preftune.models.loading.spec import make_spec
from preftune.models.loading.weights import fingerprint, untrained_head
from preftune.models.scoring.choice import load_scorer
from preftune.models.scoring.scorer import score_trees
from preftune.naming import short_name
from preftune.rewards.combined import RewardContext, RewardSource, Values
from preftune.rewards.prompts import AsTrained
from preftune.rewards.remote import RemoteReward, is_a_url

_SHARED = ("dtype", "bf16", "fp16", "use_cpu", "fast_path", "max_batch_tokens", "trust_remote_code")
_TRIED = 256
_HARMLESS_NOTES = {"empty_answer", "empty_prompt", "joined_mid_word"}


class ModelReward(RewardSource):
    def __init__(
        self,
        info: ModelInfo,
        role: Role,
        options: RewardOptions,
        columns: Columns,
        label: Output | None = None,
    ) -> None:
        """`columns` is how the policy's prompts are made."""
        names = (*_SHARED, "judge_template", "judge_labels") if role == "judge" else _SHARED
        shared: dict[str, Any] = {name: getattr(options, name) for name in names}
        own = JudgeOptions(model=info.name, data=(), **shared)
        spec = replace(make_spec(info, role, own, forms=set(), training=False), label=label)
        self.name = short_name(info.name, role)
        self.processor = spec.processor
        self._scorer = load_scorer(info, spec, own)
        self.fingerprint = fingerprint(self._scorer.model)
        trained = info.record.columns if info.record else None
        self._as_trained = AsTrained(self.name, trained, columns, options.prompt_tokens)
        self._noted: Counter[str] = Counter()

    @property
    def noted(self) -> dict[str, int]:
        return dict(self._noted)

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        return partial(self.score, samples, context)

    def score(self, samples: Sequence[Sample], context: RewardContext) -> Values:
        raise NotImplementedError

    def try_on(self, examples: Sequence[Example]) -> None:
        """For what shows in the prompts alone, such as a language that the model cannot spell."""
        tried = [self._as_trained(example) for example in examples[:: len(examples) // _TRIED + 1]]
        self.processor.encode(tried, RowLog(f"the prompts, as {self.name} reads them", read=len(tried)))

    def rate(self, examples: Sequence[Example]) -> Tensor:
        """[examples, numbers]"""
        items = [self._encode(self._as_trained(example)) for example in examples]
        with self._scorer.patched():
            scores = score_trees(self._scorer, [tree for item in items for tree in item.trees])
        scores = scores.view(len(items), -1)
        if broken := (~scores.isfinite().all(1)).nonzero().flatten().tolist():
            raise RewardFailed(
                f"the score of {self.name} is not finite for {name_rows([items[row] for row in broken])}.",
                "Try --dtype float32.",
            )
        return scores

    def _encode(self, example: Example) -> Item:
        notes: set[str] = set()
        try:
            item = self.processor.encode_one(example, notes)
        except BadRow as error:
            raise RewardFailed(
                f"{example.row.where}, for {self.name}: {error.problem}", f"{error.remedy}."
            ) from None
        for note in sorted(notes - _HARMLESS_NOTES):
            if not self._noted[note]:
                say("warning", f"for {self.name}, {NOTES[note]} (first: {example.row.where})")
            self._noted[note] += 1
        return item


class ClassifierReward(ModelReward):
    """A reward model, or one label of a classifier."""

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        self.try_on([_completed(example, "") for example in examples])

    def score(self, samples: Sequence[Sample], context: RewardContext) -> Values:
        return self.rate([_completed(sample.example, self._text(sample)) for sample in samples])[
            :, 0
        ].tolist()

    def _text(self, sample: Sample) -> str:
        return sample.joinable if self.processor.continues(sample.example.prompt) else sample.plain


def _completed(example: Example, completion: str) -> Demonstration:
    return recast(Demonstration, example, completion=as_completion(example.prompt, completion))


def model_rewards(options: RewardOptions, columns: Columns) -> list[RewardSource]:
    """In the order in which they are named."""
    models = listed(options.reward_model)
    remote = {
        model: RemoteReward(model, columns, options.prompt_tokens) for model in models if is_a_url(model)
    }
    infos = [locate(model, None, options.trust_remote_code) for model in models if not is_a_url(model)]
    for info in infos:
        if info.role == "judge":
            raise PreftuneError(f"{info.name} is a judge.", "Name it in --judge, not in --reward_model.")
        if info.role != "reward":
            raise untrained_head(info)
        require_role(info, "reward")
    classifiers = [info for info in infos if info.has_several_labels]
    labels = listed(options.reward_label)
    if labels and (not classifiers or len(labels) not in (1, len(classifiers))):
        raise PreftuneError(
            f"--reward_label has {count(len(labels), 'label')} for "
            f"{count(len(classifiers), 'reward model')} with several outputs.",
            "Give one label for each such classifier, or one for all. A model with one output needs none.",
        )
    if options.criterion_weights and len(classifiers) != 1:
        raise PreftuneError(
            f"--criterion_weights is given for {count(len(classifiers), 'model')} with several outputs.",
            "Use it with exactly one.",
        )
    wanted = iter((labels or [None]) * len(classifiers))
    outputs = {id(info): output_of(info, next(wanted), options.criterion_weights) for info in classifiers}
    local = (ClassifierReward(info, "reward", options, columns, outputs.get(id(info))) for info in infos)
    return [remote[model] if is_a_url(model) else next(local) for model in models]


def output_of(classifier: ModelInfo, label: str | None, weights: dict[str, Any] | None = None) -> Output:
    if not weights:
        return _index_of(classifier, label)
    if label:
        raise PreftuneError(
            "--reward_label and --criterion_weights both give the reward.", "Keep one of the two."
        )
    given = {_index_of(classifier, str(name)): finite_number(weight) for name, weight in weights.items()}
    if None in given.values() or not any(given.values()):
        raise PreftuneError(f"--criterion_weights is {quote(weights)}.", "Give numbers, and not all 0.")
    return tuple(given.get(index) or 0.0 for index in range(classifier.config.num_labels))


def _index_of(classifier: ModelInfo, label: str | None) -> int:
    """By name, and in any letter case unless two labels differ in nothing else."""
    names = {int(index): str(name) for index, name in classifier.config.id2label.items()}
    exact = [index for index, name in names.items() if name == label]
    found = exact or [index for index, name in names.items() if label and name.casefold() == label.casefold()]
    if len(found) != 1:
        problem = f"has no label {quote(label)}" if label else "has several labels"
        raise PreftuneError(
            f"{classifier.name} {problem}.",
            f"Give --reward_label one of {quote(list(names.values()), 400)}, or weigh them in "
            "--criterion_weights.",
        )
    return found[0]
