"""Every command that trains."""

from preftune.console import say
from preftune.data.splits import training_splits
from preftune.methods.base import Method
from preftune.methods.online import OnlineMethod
from preftune.models.record import saved_columns
from preftune.options.sampling import require_a_reward
from preftune.training.folder import Run, RunFolder

_FOR_HELD_OUT = ("max_eval_rows", "eval_steps", "predict_with_generate")


def main(method: Method) -> Run:
    if isinstance(method, OnlineMethod):
        require_a_reward(method, method.name)
    folder = RunFolder(str(method.output_dir), method.model, method.data, with_base=method.merge_adapter)
    train, held_out = training_splits(
        method, method.kinds, saved_columns(method.model, method.model_revision)
    )
    if held_out:
        held_out.limit(method.max_eval_rows, method.seed)
    elif method.eval_strategy not in (None, "no") or any(
        getattr(method, name, None) for name in _FOR_HELD_OUT
    ):
        say("warning", "there is no held-out data to evaluate on; see --eval_data and --eval_fraction")
    if method.remove_unused_columns is not None:
        say("note", "--remove_unused_columns has no effect: columns are chosen by the data's layout")

    from preftune.training.run import run

    return run(method, train, held_out, folder)
