"""The rewards that the options name."""

from collections.abc import Sequence
from typing import Any

from preftune.config.importing import as_built_in, find_functions
from preftune.config.judging import is_an_api_judge
from preftune.config.rollouts import EpisodeOptions
from preftune.config.sampling import RewardOptions, listed
from preftune.data.examples import Example
from preftune.data.layouts.columns import Columns
from preftune.distributed import Distributed
from preftune.rewards.api.reward import ApiJudgeReward
from preftune.rewards.built_in import BUILT_IN, EnvironmentReward
from preftune.rewards.combined import CombinedReward, RewardSource
from preftune.rewards.functions import FunctionReward
from preftune.rewards.judges import JudgeReward
from preftune.rewards.models import model_rewards


def load_rewards(
    options: RewardOptions,
    columns: Columns,
    prompts: Sequence[Example],
    each: int,
    distributed: Distributed | None = None,
    *,
    dry_run: bool = False,
) -> CombinedReward:
    """`prompts` are all that it will meet, with `each` completions. A `dry_run` pays for no call."""
    distributed = distributed or Distributed()
    functions = function_rewards(listed(options.reward_function), options.reward_timeout)
    judges: list[RewardSource] = []
    if is_an_api_judge(options.judge):
        judges.append(ApiJudgeReward(options, distributed.world_size, dry_run=dry_run))
    for source in (*functions, *judges):  # before any model is loaded
        source.check(prompts, each)
    models = model_rewards(options, columns)
    local = [JudgeReward(options, columns)] if options.judge is not None and not judges else []
    for model in (*models, *local):
        model.check(prompts, each)
    sources = [*models, *functions, *judges, *local]
    if isinstance(options, EpisodeOptions) and options.environment:
        sources.append(EnvironmentReward(options.environment))
    return CombinedReward(sources, options.reward_weights, options.missing_eos_penalty, distributed)


def function_rewards(
    entries: list[Any], timeout: float | None = None, *, has_tokens: bool = True
) -> list[RewardSource]:
    """The user's own functions and the built-in ones, in the order given."""
    found = iter(find_functions([own for own in entries if not as_built_in(own)], "--reward_function"))
    return [
        BUILT_IN[named[0]](*named) if named else FunctionReward(next(found), timeout, has_tokens=has_tokens)
        for named in map(as_built_in, entries)
    ]
