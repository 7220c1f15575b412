"""The training loop of every method."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from preftune.console import count, say
from preftune.data.trees import Item
from preftune.errors import NotFinite
from preftune.evaluation.figures import batch_of, describe
from preftune.methods.base import Method
from preftune.models.cache import cached_scores
from preftune.models.passes import score_all
from preftune.models.scorer import Scorer
from preftune.progress import progress
from preftune.training.learner import Learner
from preftune.training.plan import Plan
from preftune.training.tally import Tally, total_weight

Figures = dict[str, Any]


@dataclass
class Outcome:
    seconds: float = 0.0
    """The reference pass and the updates, without evaluating and saving."""
    tokens: int = 0
    evaluations: dict[str, Figures] = field(default_factory=dict)

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - started


class Reference(NamedTuple):
    """The reference's scores, computed once, so that it need not stay in memory."""

    train: Tensor
    held_out: Tensor | None
    seconds: float


def score_reference(scorer: Scorer, plan: Plan, items: Sequence[Item], held_out: Sequence[Item]) -> Reference:
    seen, clock = plan.rows_seen(), Outcome()
    with clock.timed():
        scores = cached_scores(scorer, [items[row] for row in seen], "reference")
    train = scores.new_full((len(items), scores.shape[1]), torch.nan)
    train[seen] = scores
    return Reference(
        train, cached_scores(scorer, held_out, "held-out reference") if held_out else None, clock.seconds
    )


def train(
    method: Method,
    learner: Learner,
    plan: Plan,
    items: Sequence[Item],
    held_out: Sequence[Item],
    reference: Reference | None,
    log: Callable[[Figures], None],
    save_checkpoint: Callable[[int], Path],
) -> Outcome:
    """Without a `reference`, a method that needs one takes the model as it is now."""
    scorer = learner.scorer
    before = None
    if reference is None and method.needs_reference:
        reference = score_reference(scorer, plan, items, held_out)
        before = reference.held_out
    reference_seconds = reference.seconds if reference else 0.0
    outcome = Outcome(reference_seconds)

    def evaluate(scores: Tensor | None = None) -> Figures:
        scores = score_all(scorer, held_out, "evaluating") if scores is None else scores
        batch = batch_of(held_out, scores, reference.held_out if reference else None)
        tally = Tally.of([method.losses(batch)], total_weight(method, held_out))
        return tally.means() | describe(batch, method.ranking)

    if held_out:
        outcome.evaluations["before"] = evaluate(before)

    since_logged = Tally()
    overflows = 0
    with progress("training", plan.steps) as advance:
        for step, rows in enumerate(plan.updates(), 1):
            batch = list(map(method.draw, (items[row] for row in rows), plan.coins(step, rows)))
            try:
                with outcome.timed():
                    tally, optimizer = learner.update(batch, reference.train[rows] if reference else None)
            except NotFinite as error:
                kept = f" The weights before it are in {save_checkpoint(step - 1)}." if step > 1 else ""
                raise NotFinite(
                    error.problem, f"Stopped before update {step}.{kept}\n{error.remedy}"
                ) from None
            since_logged.add(tally)
            overflows += optimizer["grad_norm"] is None
            outcome.tokens += sum(item.tree.size for item in batch)
            speed = outcome.tokens / (outcome.seconds - reference_seconds)
            advance(1, f"loss {tally.means()['loss']:.4f}  {speed:,.0f} tokens/s")

            if plan.saves_at(step):
                save_checkpoint(step)
            evaluated = {}
            if held_out and plan.evaluates_at(step):
                latest = outcome.evaluations["after"] = evaluate()
                evaluated = {
                    f"eval_{name}": value for name, value in latest.items() if isinstance(value, float)
                }
                shown = [
                    f"{name} {latest[name]:.4f}" for name in ("loss", "accuracy", "auc") if name in latest
                ]
                say("held out", f"update {step}  {'  '.join(shown)}")
            if evaluated or plan.logs_at(step):
                log(
                    {
                        "step": step,
                        "epoch": step / plan.steps_per_epoch,
                        **since_logged.means(),
                        **optimizer,
                        **evaluated,
                    }
                )
                since_logged = Tally()
    if overflows:
        say("note", f"skipped {count(overflows, 'update')} whose gradient overflowed float16")
    return outcome
