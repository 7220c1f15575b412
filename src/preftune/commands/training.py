"""Every command that trains."""

import re

from preftune.config.sampling import require_a_reward
from preftune.console import console_settings, say
from preftune.data.splits.choosing import training_splits
from preftune.data.splits.split import Split
from preftune.distributed import Distributed
from preftune.errors import PreftuneError
from preftune.methods.base import BaseMethod
from preftune.methods.online import OnlineMethod
from preftune.models.loading.record import saved_columns
from preftune.training.folder import RunFolder
from preftune.training.result import Run

_FOR_HELD_OUT = ("max_eval_rows", "eval_steps", "predict_with_generate")


def main(method: BaseMethod) -> Run:
    with console_settings(silent=not Distributed.from_env().is_main):
        require_what_it_needs(method)
        folder = RunFolder.of(method, method.data)
        train, held_out = splits_of(method)

        from preftune.training.run import run_training

        return run_training(method, train, held_out, folder)


def require_what_it_needs(method: BaseMethod) -> None:
    if isinstance(method, OnlineMethod):
        require_a_reward(method, method.name)


def splits_of(method: BaseMethod) -> tuple[Split, Split | None]:
    train, held_out = training_splits(
        method, method.kinds, saved_columns(method.model, method.model_revision)
    )
    _check_held_out(held_out, method)
    method.check_hub()
    if method.remove_unused_columns is not None:
        say("note", "--remove_unused_columns has no effect: columns are chosen by the data's layout")
    return train, held_out


def _check_held_out(held_out: Split | None, method: BaseMethod) -> None:
    if method.verdict_rewards and not held_out:
        raise PreftuneError(
            "there are no held-out prompts for a win rate.", "Give --eval_data or --eval_fraction."
        )
    if not held_out and method.tracks_the_best:
        raise PreftuneError(
            "there is no held-out data to pick the best checkpoint by.",
            "Give --eval_data or --eval_fraction.",
        )
    expected = method.eval_strategy not in (None, "no") or any(
        getattr(method, n, None) for n in _FOR_HELD_OUT
    )
    if expected and not held_out:
        say("warning", "there is no held-out data to evaluate on; see --eval_data and --eval_fraction")
    if held_out and method.tracks_the_best:
        if "(test)" in held_out.row_log.source:
            raise PreftuneError(
                "a test split must not pick a checkpoint, or its metrics would flatter the model.",
                "Hold out some of the training rows with --eval_fraction, and run `preftune eval` on the "
                "test split.",
            )
        if re.search(r"(^|[/_.-])test\.\w+$", held_out.row_log.source):
            say("warning", f"{held_out.row_log.source} picks the checkpoint, so it is no longer a fair test")
