"""A whole run, from examples to a saved model. All that can be refused is refused before training."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from preftune.data.prompts import encode_prompts
from preftune.data.shelf import Lazy
from preftune.data.split import Split
from preftune.data.stored import tokenised
from preftune.data.trees import Item
from preftune.evaluation.exam import Exam
from preftune.methods.base import Method
from preftune.methods.online import OnlineMethod
from preftune.options.training import WritingOptions
from preftune.rewards.panel import Panel
from preftune.training import loop
from preftune.training.folder import Run, RunFolder
from preftune.training.mixture import Mixture
from preftune.training.offline import OfflineCourse, Reference, score_reference
from preftune.training.online import OnlineCourse
from preftune.training.plan import Plan
from preftune.training.reinforcer import Reinforcer
from preftune.training.rig import Rig, Setup


def run(method: Method, train: Split, held_out: Split | None, folder: RunFolder) -> Run:
    forms = train.forms | (held_out.forms if held_out else set())
    setup = replace(Setup.of(method, forms, train.columns, folder), scorers=train.ledger.scorers)
    items = _encode(method, setup, train, training=True)
    held_out_items = _encode(method, setup, held_out, training=False) if held_out else []
    method = setup.resolve(method.fitted(items))
    rows: dict[str, Any] = {
        "rows": train.ledger.as_dict(),
        "eval_rows": held_out.ledger.as_dict() if held_out else None,
    }
    remarks = train.ledger.remarks | (held_out.ledger.remarks if held_out else {})
    rows["data_warnings"] = [text for text, label in remarks.items() if label in ("warning", "check")]
    if isinstance(method, OnlineMethod):
        return _online(method, setup, items, held_out_items, rows)
    return _offline(method, setup, items, held_out_items, rows)


def _offline(
    method: Method, setup: Setup, items: Sequence[Item], held_out: Sequence[Item], rows: dict[str, Any]
) -> Run:
    plan, outcome, reference = _plan(method, items), loop.Outcome(), None
    exam = _exam(method, setup, held_out)
    # Before the policy is loaded, so that the two are never in memory together.
    if other := setup.load_named_reference(method):
        with other.engaged():
            reference = Reference(*score_reference(other, plan, items, held_out, outcome), is_the_model=False)
        del other
    with closing(Rig(setup, method, plan)) as rig:
        if reference is None and method.needs_reference:
            with rig.engaged():
                reference = Reference(
                    *score_reference(rig.scorer, plan, items, held_out, outcome), is_the_model=True
                )
        loop.train(
            OfflineCourse(rig, items, held_out, reference, exam), rig, outcome, evaluating=bool(held_out)
        )
        return rig.save(rows | outcome.as_dict())


def _online(
    method: OnlineMethod,
    setup: Setup,
    prompts: Sequence[Item],
    held_out: Sequence[Item],
    rows: dict[str, Any],
) -> Run:
    examples = [prompt.example for prompt in (*prompts, *held_out)]
    panel = Panel(method, setup.columns, examples, method.replies_per_prompt)
    plan, reference, outcome = _plan(method, prompts), setup.load_named_reference(method), loop.Outcome()
    with closing(Rig(replace(setup, scorers=panel.scorers), method, plan)) as rig:
        reinforcer = Reinforcer(rig, method, reference)
        loop.train(
            OnlineCourse(reinforcer, panel, prompts, held_out), rig, outcome, evaluating=bool(held_out)
        )
        reinforcer.require_an_update()
        return rig.save(rows | outcome.as_dict() | reinforcer.account() | {"reward_inputs": panel.noted})


def _encode(method: Method, setup: Setup, split: Split, *, training: bool) -> Sequence[Item]:
    feeder, ledger = setup.blueprint.feeder, split.ledger
    items: Sequence[Item]
    if isinstance(method, OnlineMethod):
        items = encode_prompts(split.examples, ledger, feeder, method, method.seed)
    else:
        assert isinstance(split.examples, Lazy)
        settings = {"drop_overlong": method.overlong == "drop", "training": training}
        items = tokenised(
            split.examples, ledger, feeder, method.select, method.select.__qualname__, **settings
        )
    ledger.report("train" if training else "eval")
    return method.arrange(items if training else list(items), feeder)


def _exam(method: Method, setup: Setup, held_out: Sequence[Item]) -> Exam | None:
    if not held_out or not isinstance(method, WritingOptions):
        return None
    if not method.predict_with_generate:
        return Exam(held_out, setup.blueprint, setup.columns, method, most=method.logged_samples)
    exam = Exam(held_out, setup.blueprint, setup.columns, method)
    exam.account(required=True)
    return exam


def _plan(method: Method, items: Sequence[Item]) -> Plan:
    return Plan(method, len(items), Mixture.of((item.example.stratum for item in items), method))
