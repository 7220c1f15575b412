"""The trainer of reward models, which can fit their heads on frozen states and leave length out of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from preftune.console import count, quote, say
from preftune.data.criteria import MOST_CRITERIA, criterion_of, heads_of
from preftune.data.examples import Example, Labelled
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.evaluation.intervals import units_of
from preftune.evaluation.linear import FOLDS, Problem, cross_validate, on_fewer_rows
from preftune.evaluation.predictions import Predictions, problem_of
from preftune.evaluation.text import LINES
from preftune.kinds import Metrics
from preftune.methods.base import Batch, Losses
from preftune.methods.reward import Reward
from preftune.models.loading.spec import ModelSpec
from preftune.models.parts import is_multimodal
from preftune.models.scoring.scorer import RowScores, score_by_head
from preftune.models.scoring.states import frozen_states, head_of
from preftune.run_format import OFFLINE_STATE, from_stored, to_stored
from preftune.training.checkpoints import State
from preftune.training.result import Run
from preftune.training.signals import Signals
from preftune.training.trainer import Trainer

_FEWEST_FOR_A_HEAD = 2 * FOLDS
_ROWS_FOR_THE_LENGTH_TERM = 20_000
_STEEPEST = 10
"""Where length alone decides every row, its term would grow without end."""


def with_its_heads(spec: ModelSpec, method: Reward, examples: Sequence[Example]) -> ModelSpec:
    """With the criteria and the layers that the options ask for."""
    info, column, layers = spec.info, method.criterion_column, method.num_hidden_layers
    if (column or layers) and (method.use_peft or info.adapter is not None or info.live is not None):
        raise PreftuneError(
            f"--{'criterion_column' if column else 'num_hidden_layers'} changes the model's shape, which "
            "takes a whole model that is loaded by its name.",
            "Do without --use_peft, and give --model a folder or a hub id.",
        )
    if layers and (is_multimodal(info.config) or layers > info.config.num_hidden_layers):
        problem = (
            "is multimodal" if is_multimodal(info.config) else f"has {info.config.num_hidden_layers} layers"
        )
        raise PreftuneError(f"{info.name} {problem}.", "Remove --num_hidden_layers, or lower it.")
    sizes = Counter(criterion_of(example, column) for example in examples) if column else Counter()
    if column and not 2 <= len(sizes) <= MOST_CRITERIA:
        raise PreftuneError(
            f"{column} has {count(len(sizes), 'value')}.",
            f"Give --criterion_column one with 2 to {MOST_CRITERIA}.",
        )
    name, size = min(sizes.items(), key=lambda own: own[1], default=("", len(examples)))
    if method.fit_head and size < _FEWEST_FOR_A_HEAD:
        raise PreftuneError(
            f"there are {count(size, 'training row')}{f' for {quote(name)}' if name else ''}, and "
            f"cross-validating a head takes {_FEWEST_FOR_A_HEAD}.",
            "Add rows.",
        )
    return replace(spec, criteria=tuple(sorted(sizes)), num_layers=layers)


class RewardTrainer(Trainer):
    """With --fit_head only, fitting the head is the run's one step."""

    method: Reward
    _head_facts: Metrics | None

    def _before_loading(self, stored: State) -> None:
        super()._before_loading(stored)
        self._head_facts = from_stored(OFFLINE_STATE, stored).get("head_facts")

    def _trained_module(self) -> torch.nn.Module:
        return super()._trained_module() if self.method.takes_steps else head_of(self.scorer)

    def _method_state(self) -> State:
        own = {"head_facts": self._head_facts} if self._head_facts else {}
        return super()._method_state() | to_stored(OFFLINE_STATE, own)

    def train(self, signals: Signals) -> None:
        if not self.method.fit_head or self.state.step:
            return super().train(signals)
        self._heads(self.eval_dataset)  # a held-out row that has none is refused before the long part
        with signals.at_once(), self.state.timed():  # the states are cached, so nothing is lost
            states = frozen_states(self.scorer, self.dataset, "reading")
            if self.eval_dataset:  # with the head at zero, which is chance
                self._initial_eval_scores = torch.zeros(
                    len(self.eval_dataset), len(self.dataset[0].tree.branches)
                )
                self.state.evaluations["before"] = self._seeded_evaluation(final=False)
            weights, biases, self._head_facts = self.distributed.on_main(
                lambda: self._fitted(states.double().numpy())
            )
        with torch.no_grad():
            head = head_of(self.scorer)
            head.weight.copy_(torch.from_numpy(weights))
            if head.bias is not None:
                head.bias.copy_(torch.from_numpy(biases))
        if self.method.takes_steps:
            return super().train(signals)
        self.state.step = 1
        self.state.tokens = sum(item.tree.num_tokens for item in self.dataset)
        self.folder.commit()
        if self.eval_dataset:
            self.state.evaluations["after"] = self._seeded_evaluation(final=True)
            self.after_evaluating(1, self.state.evaluations["after"])
        after = self.state.evaluations.get("after", {})
        line = {"step": 1} | {f"eval_{name}": own for name, own in after.items() if isinstance(own, float)}
        self.log_line(line)
        return None

    def _fitted(self, states: Any) -> tuple[Any, Any, Metrics]:
        """The weights and biases of all heads, and their cross-validated metrics."""
        examples, heads = [item.example for item in self.dataset], np.array(self._heads(self.dataset))
        states = states.reshape(len(examples), -1, states.shape[1])
        weights, biases, penalties = [], [], {}
        predictions, on_fewer = np.zeros(len(examples)), dict[float, Any]()
        for head, name in enumerate(self.spec.criteria or ["the head"]):
            own = states[rows := heads == head].reshape(-1, states.shape[2])
            mean, spread = own.mean(0), own.std(0)
            scale = np.where(
                spread > 1e-6 * spread.max(), 1 / np.maximum(spread, 1e-30) / np.sqrt(len(mean)), 0
            )
            problem = self._problem([examples[place] for place in np.flatnonzero(rows)], (own - mean) * scale)
            found = cross_validate(problem)
            fit, penalties[name], predictions[rows] = (
                problem.fit(found.penalty),
                found.penalty,
                found.predictions,
            )
            weights.append(fit.weights * scale)
            biases.append((fit.controls[0] if self.method.pointwise else 0) - mean @ weights[-1])
            for share, values in on_fewer_rows(problem, found.penalty).items():
                on_fewer.setdefault(share, np.zeros(len(examples)))[rows] = values
        facts: Metrics = {"penalties": penalties}
        if len({own.good if isinstance(own, Labelled) else None for own in examples}) > self.method.pointwise:
            measured = Predictions(examples, units_of(examples), predictions)
            facts |= measured.metrics() | measured.curve(on_fewer)
            line = LINES[facts["metric"]]._replace(interval="interval")
            say("head", f"cross-validated {line.label} {line.cell(facts, 'value')}")
        return np.array(weights), np.array(biases), facts

    def _problem(self, examples: Sequence[Example], features: Any) -> Problem:
        return problem_of(examples, features, by_score=True, length_control=self.method.length_control)

    def _heads(self, items: Sequence[Item]) -> list[int]:
        column = self.method.criterion_column
        return (
            heads_of((item.example for item in items), column, self.spec.criteria)
            if column
            else [0] * len(items)
        )

    def _score_held_out(self) -> RowScores:
        if not self.spec.criteria:
            return super()._score_held_out()
        return RowScores(
            score_by_head(self.scorer, self.eval_dataset, self._heads(self.eval_dataset), "evaluating")
        )

    def loss(self, batch: Batch) -> Losses:
        return self.method.loss(batch, self._length_coefficient)

    @cached_property
    def _length_coefficient(self) -> float:
        """Of the log length, fitted to the training labels with nothing else."""
        if not self.method.length_control:
            return 0.0
        examples = [
            item.example for item in self.dataset[:: len(self.dataset) // _ROWS_FOR_THE_LENGTH_TERM + 1]
        ]
        nothing = np.zeros((sum(len(example.completions) for example in examples), 0))
        return float(np.clip(self._problem(examples, nothing).fit(1).controls[-1], -_STEEPEST, _STEEPEST))

    def save(self, facts: dict[str, Any]) -> Run:
        return super().save(facts | ({"head": self._head_facts} if self._head_facts else {}))
