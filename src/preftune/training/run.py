"""A whole run, from examples to a saved model. All that can be refused is refused before training."""

import platform
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from accelerate.utils import set_seed

from preftune.console import count, say
from preftune.data.columns import Columns
from preftune.data.splits import Split
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.methods.base import Method
from preftune.models.blueprint import Blueprint, draw_up
from preftune.models.devices import choose_compute
from preftune.models.loading import check_adapter_options, load_for_training
from preftune.models.locating import locate_model, locate_reference
from preftune.models.origin import Origin, require_role, unwrap
from preftune.models.patches import checkpointed
from preftune.models.probe import open_scorer
from preftune.models.record import Record
from preftune.models.reference import open_reference
from preftune.options.training import ReferenceOptions
from preftune.training import loop
from preftune.training.card import model_card
from preftune.training.folder import Run, RunFolder
from preftune.training.learner import Learner
from preftune.training.plan import Plan
from preftune.training.recipe import as_recipe, changed_options, resolved
from preftune.training.runtime import accelerated, check_runtime
from preftune.training.saving import Saver
from preftune.version import FORMAT_VERSION, __version__


def run(method: Method, train: Split, held_out: Split | None, folder: RunFolder) -> Run:
    check_runtime(method)
    origin = locate_model(method)
    require_role(origin, method.role, merging=method.merge_adapter)
    check_adapter_options(origin, method)
    named_reference = _named_reference(method, origin)
    forms = train.forms | (held_out.forms if held_out else set())
    blueprint = draw_up(origin, method.role, method, forms=forms, training=True)
    items = _encode(method, blueprint, train, training=True)
    held_out_items = _encode(method, blueprint, held_out, training=False) if held_out else []

    compute = choose_compute(method)
    method = resolved(method.fitted(items), blueprint, train.columns, compute, folder.path)
    recipe, comment = as_recipe(method)
    say("options", changed_options(method, recipe))
    plan, reference = Plan(method, len(items)), None
    if named_reference:  # before the policy is loaded, so that the two are never in memory together
        with open_reference(named_reference, blueprint, method, compute) as other:
            reference = loop.score_reference(other, plan, items, held_out_items)
        del other
    set_seed(method.seed)
    model, merged_base = load_for_training(blueprint, method, compute)
    saver = Saver(model, blueprint, _record(method, blueprint, named_reference or origin, train.columns))

    with ExitStack() as stack:
        scorer = stack.enter_context(open_scorer(model, blueprint, method, compute))
        if method.gradient_checkpointing:
            stack.enter_context(checkpointed(unwrap(model)))
        accelerator = stack.enter_context(accelerated(method, method.run_name or folder.path.name, recipe))
        learner = Learner(method, scorer, plan, accelerator)
        folder.claim(recipe, comment)
        if merged_base:
            saver.save_base(merged_base, folder.path)
            del merged_base
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        say(
            "model",
            f"training {trained:,} of {model.num_parameters():,} parameters for "
            f"{count(plan.steps, 'update')}, on {compute.device.type} "
            f"in {compute.dtype_name} ({scorer.path} path)",
        )

        def log(figures: dict[str, Any]) -> None:
            folder.log(figures)
            accelerator.log(figures, step=figures["step"])

        def checkpoint(step: int) -> Path:
            return saver.checkpoint(folder.checkpoint(step))

        outcome = loop.train(method, learner, plan, items, held_out_items, reference, log, checkpoint)
        saver.save(folder.path)

    summary = {
        "format_version": FORMAT_VERSION,
        "method": method.name,
        "rows": train.ledger.as_dict(),
        "eval_rows": held_out.ledger.as_dict() if held_out else None,
        "steps": plan.steps,
        "train_seconds": outcome.seconds,
        "train_tokens": outcome.tokens,
        "device": compute.device.type,
        "dtype": compute.dtype_name,
        "fast_path": scorer.path == "fast",
        "eval": outcome.evaluations,
        "versions": _versions(),
    }
    folder.write_summary(summary)
    card = model_card(method, blueprint, summary, adapter=model is not unwrap(model))
    (folder.path / "README.md").write_text(card, encoding="utf-8")
    # Passed to a later call, the object now leads to its tokenizer and record, and to its own weights.
    model.name_or_path = str(folder.path.resolve())
    return Run(folder.path, summary, model, blueprint.tokenizer)


def _encode(method: Method, blueprint: Blueprint, split: Split, *, training: bool) -> list[Item]:
    selected = [method.select(example, split.ledger) for example in split.examples]
    items = blueprint.feeder.encode(
        [example for example in selected if example is not None],
        split.ledger,
        drop_overlong=method.overlong == "drop",
        training=training,
    )
    split.ledger.report("train" if training else "eval")
    return method.arrange(items, blueprint.feeder)


def _named_reference(method: Method, policy: Origin) -> Origin | None:
    if not isinstance(method, ReferenceOptions) or method.ref_model in (None, method.model):
        return None
    if method.ref_model == "none":
        raise PreftuneError(
            f"{method.name} needs a reference.",
            "Remove --ref_model, and it is --model as it is at the start.",
        )
    return locate_reference(method.ref_model, policy)


def _record(method: Method, blueprint: Blueprint, reference: Origin, columns: Columns) -> Record:
    record = Record(method.name, blueprint.feeder.feeding, method.ranking, columns=columns)
    # A model in memory may differ from the one that it was loaded from.
    if not method.needs_reference or reference.live is not None:
        return record
    base = None if reference.adapter is None else reference.weights[0]
    return replace(
        record, reference=reference.name, reference_revision=reference.revision, reference_base=base
    )


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "peft")}
    return {"preftune": __version__, "python": platform.python_version(), **libraries}
