"""What a policy generates for held-out rows that have completions: for chrF, and for the verdict."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from preftune.config.training import EvalSampleOptions
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.evaluation.generation_check import GenerationCheck
from preftune.evaluation.generation_eval import GenerationEval, chrf_metrics
from preftune.generation.generator import Sampler
from preftune.kinds import Metrics
from preftune.methods.base import BaseMethod
from preftune.rewards.combined import CombinedReward
from preftune.training.engines.runtime import shards_weights
from preftune.training.setup import RunSetup


class HeldOutSampling(NamedTuple):
    chrf: GenerationEval | None = None
    """Runs at every evaluation."""
    check: GenerationCheck | None = None
    """Runs at the start, and on weights that the run may save."""
    logged_samples: int = 0

    @classmethod
    def of(
        cls,
        method: BaseMethod,
        run: RunSetup,
        items: Sequence[Item],
        steps: int,
        reward: CombinedReward | None,
    ) -> Self:
        if not (items and isinstance(method, EvalSampleOptions) and run.spec.role == "policy"):
            return cls()
        chrf = GenerationEval(items, run.spec, run.columns, method) if method.predict_with_generate else None
        if chrf:
            chrf.report_prompts(required=True)
        return cls(chrf, generation_check(method, run, items, steps, reward), method.logged_samples)

    def run(self, sampler: Sampler, *, at_the_start: bool) -> tuple[list[Metrics], Metrics]:
        """The samples to log, and the metrics."""
        lines, metrics = list[Metrics](), Metrics()
        if self.check:
            lines, generated = self.check.run(sampler, at_the_start=at_the_start)
            metrics = {"generated": generated} if generated else {}
        if self.chrf:
            predictions = self.chrf.run(sampler)
            lines = [own.as_dict() for own in predictions[: self.logged_samples]]
            metrics |= chrf_metrics(predictions)
        return lines[: self.logged_samples], metrics


def generation_check(
    method: BaseMethod, run: RunSetup, items: Sequence[Item], steps: int, reward: CombinedReward | None
) -> GenerationCheck | None:
    """None if the run generates nothing for its verdict."""
    if not (items and isinstance(method, EvalSampleOptions) and run.spec.role == "policy"):
        return None
    # A few samples are not worth needing the whole of a sharded model on one device.
    affordable = method.predict_with_generate or not shards_weights(method, run.distributed)
    if not (reward or (method.logged_samples and affordable)):
        return None
    rows, scorers = steps * method.global_batch_size, run.record(method).scorers
    check = GenerationCheck(items, run.spec, run.columns, method, rows, reward, scorers)
    if reward and not check.prompts:
        raise PreftuneError(
            "no held-out row has both a prompt to generate from and a good completion.",
            "Remove --reward_model, --reward_function and --judge.",
        )
    return check if check.prompts else None
