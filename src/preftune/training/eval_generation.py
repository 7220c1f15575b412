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


class EvalGeneration(NamedTuple):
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
        arguments, chrf, check = (items, run.spec, run.columns, method), None, None
        if method.predict_with_generate:
            chrf = GenerationEval(*arguments)
            chrf.report_prompts(required=True)
        # A few samples are not worth needing the whole of a sharded model on one device.
        affordable = method.predict_with_generate or not shards_weights(method, run.distributed)
        if reward or (method.logged_samples and affordable):
            rows = steps * method.global_batch_size
            check = GenerationCheck(*arguments, rows, reward, run.record(method).scorers)
            check = check if check.prompts else None
        if reward and not check:
            raise PreftuneError(
                "no held-out row has both a prompt to generate from and a good completion.",
                "Remove --reward_model, --reward_function and --judge.",
            )
        return cls(chrf, check, method.logged_samples)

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
