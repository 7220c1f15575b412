"""The known ways to fail without an error. Each warning is a finding, and on a second line what to do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from preftune.console import count, say
from preftune.evaluation.history import History
from preftune.evaluation.text import FAULTS
from preftune.kinds import Metrics
from preftune.run_format import REPLACED_WEIGHTS

_COLLAPSED = "It has collapsed: {}.\nLower --learning_rate, or train for fewer steps."
_POSITION_BIAS = 0.2
_FEWEST_VERDICTS = 10
_FOLLOWS_LENGTH = 0.8
_RUNAWAY_KL_PER_TOKEN = 1.0
_FAR_KL, _FAR_KL_PER_TOKEN = 20, 2
"""Both must be passed, since the right answer of a few tokens may well have been unlikely."""
_WORSE_LOSS = 1.1
_COLLAPSE = 1.0
"""Nats a token that the good completions may lose: their perplexity may grow by a factor of e."""
_HARDLY_MOVED, _HARDLY_CHANGED = 1e-3, 0.99
"""Nats a token, or else the share of completions that are the same."""
_STEPS_AVERAGED = 3
_USUAL_FALL, _USUAL_NATS = 0.05, 3
"""Of a log-probability: as a share of it, or where it is not logged."""
_NEARLY_ALL = 0.9
_WINDOW = 3
"""Steps that are averaged, at the start and of late, so that one odd batch is no alarm."""


def of_evaluation(metrics: Metrics, run: History | None = None) -> Iterator[str]:
    """`run` is the one that made the model."""
    if collapse := (run and collapse_of(run)) or collapse_in(metrics):
        yield _COLLAPSED.format(collapse)
    yield from trained_on(metrics.get("overlap", {}))
    yield from _position(metrics)
    low, high = metrics.get("length_bias_interval") or (0, 0)
    if low > 0 or high < 0:
        yield (
            f"The judge favours {'long' if low > 0 else 'short'} completions: it picks the longer one "
            f"{100 * abs(metrics['length_bias']):.0f} points {'more' if low > 0 else 'less'} often than the "
            "labels do.\nSay in --rubric how much length should count, or use another judge."
        )
    for better, other in (("shorter", "longer"), ("longer", "shorter")) if "judge" not in metrics else ():
        if metrics.get(f"{better}_interval", [0, 1])[1] < 0.5 < metrics.get(f"{other}_accuracy", 0):
            yield (
                f"It goes by length: it is right in {metrics[f'{other}_accuracy']:.0%} of the pairs where "
                f"the {other} completion is better, but in {metrics[f'{better}_accuracy']:.0%} where the "
                f"{better} is.\n"
                + (
                    "A likelihood does that by itself, so see the other accuracies too."
                    if metrics["ranked_by"].endswith("likelihood")
                    else f"Train on more pairs in which the {better} completion wins."
                )
            )
        elif metrics.get(f"{better}_pairs") == 0 and metrics.get(f"{other}_pairs", 0) >= _FEWEST_VERDICTS:
            yield (
                f"These pairs cannot tell the model from one that counts characters: the {better} completion "
                "never wins.\nAdd pairs in which it does."
            )
    if metrics.get("copy_rate", 0) >= 0.5 and metrics["copy_chrf"] < 100:
        yield (
            f"It mostly copies: {metrics['copy_rate']:.0%} of its completions are their input again.\n"
            f"Copying alone has a chrF of {metrics['copy_chrf']:.1f}, so judge its {metrics['chrf']:.1f} by "
            "that."
        )


def of_comparison(metrics: Metrics, run: History | None = None) -> Iterator[str]:
    if collapse := (run and collapse_of(run)) or faults_in(metrics, severe=True):
        yield _COLLAPSED.format(collapse)
    yield from trained_on(metrics.get("overlap", {}))
    yield from _of_the_scorer(metrics)
    yield from _of_completions(metrics)


def _of_completions(metrics: Metrics) -> Iterator[str]:
    if fault := faults_in(metrics, severe=False):
        remedy = f"Read them. If they are only longer, raise {_limits(metrics)}."
        yield f"It may have collapsed: {fault}.\n{remedy}"
    ours, theirs = metrics.get("unfinished", 0), metrics.get("baseline_unfinished", 0)
    if "win_rate" in metrics and max(ours, theirs) >= _NEARLY_ALL:
        yield (
            f"The budget truncated {theirs:.0%} of the baseline's completions and {ours:.0%} of the model's, "
            f"so the scorer saw only how they begin.\nUnless that is the aim, raise {_limits(metrics)}."
        )


def _limits(metrics: Metrics) -> str:
    """The options that leave a completion unfinished."""
    return "--max_new_tokens or --max_turns" if "turns" in metrics else "--max_new_tokens"


def _of_the_scorer(metrics: Metrics) -> Iterator[str]:
    if names := metrics.get("trained_against"):
        yield (
            f"The model was trained against {' and '.join(names)}, which also scores it here.\n"
            "A win shows that it learnt that reward, flaws included. Check with another scorer, and read "
            "the completions."
        )
    yield from _position(metrics)
    low, high = metrics.get("longer_wins_interval", (0, 1))
    share = metrics.get("longer_wins", 0.5)
    grew = metrics["characters"] > 1.2 * metrics["baseline_characters"]
    by_length = max(share, 1 - share) >= 0.9 and not low <= 0.5 <= high
    # If one side is nearly always the longer, its wins may as well be on merit.
    both_ways = abs(metrics.get("model_is_longer", 0.5) - 0.5) <= 0.3
    if by_length and not both_ways and abs(metrics.get("length_correlation", 0)) < _FOLLOWS_LENGTH:
        yield (
            f"This cannot tell quality from length: the {'longer' if share > 0.5 else 'shorter'} "
            f"one wins {max(share, 1 - share):.0%} of the time, and is mostly the same policy's.\nRead them."
        )
    elif by_length:
        yield (
            f"The scorer goes by length: the {'longer' if share > 0.5 else 'shorter'} completion wins "
            f"{max(share, 1 - share):.0%} of the time, so counting characters would give much the same "
            "result.\nCheck it with `preftune eval` on pairs whose lengths point the other way."
        )
    elif grew and metrics.get("similar_length_interval", [0, 1])[0] <= 0.5 < metrics["interval"][0]:
        yield (
            f"Length may explain the win: completions grew from {metrics['baseline_characters']:.0f} to "
            f"{metrics['characters']:.0f} characters, and among those of similar length no win is shown.\n"
            "Read the completions, or compare on more prompts."
        )
    if metrics.get("repetition", 0) > metrics.get("baseline_repetition", 0) + 0.2:
        yield (
            f"The model repeats itself: {metrics['repetition']:.0%} of its token pairs came earlier in the "
            f"completion, against {metrics['baseline_repetition']:.0%}.\n"
            "Train for less long, or closer to the reference."
        )


def of_run(run: History) -> Iterator[str]:
    if run.after:
        if collapse := collapse_of(run):
            yield _COLLAPSED.format(collapse)
        yield from trained_on(run.summary.get("held_out_overlap", {}))
        yield from picked_the_checkpoint(run)
        if "scored_by" in run.generated:
            yield from _of_the_scorer(run.generated)
        yield from _of_completions(run.generated)
        yield from of_evaluation(run.after)
    for check in (_reward_from_length, _runaway_kl) if run.is_online else (both_less_likely, _overfitting):
        yield from check(run)


def collapse_of(run: History) -> str | None:
    return collapse_in(run.after)


def collapse_in(evaluation: Metrics, limit: float = _COLLAPSE) -> str | None:
    """The evidence, as a clause for the warning and for the verdict."""
    before, after = (evaluation.get(name, 0) for name in ("good_loss_before", "good_loss"))
    if after > before + limit:
        return f"its loss on the good held-out completions rose from {before:.2f} to {after:.2f} nats a token"
    if faults := faults_in(evaluation.get("generated", {}), severe=True):
        return faults
    kl, length = evaluation.get("kl", 0), evaluation.get("length", math.inf)
    if kl > max(_FAR_KL, _FAR_KL_PER_TOKEN * length):
        return f"its completions are nothing like the reference's, at a KL of {kl / length:.1f} nats a token"
    return None


def faults_in(generated: Metrics, *, severe: bool) -> str | None:
    clauses = [
        f"{generated[name]:.0%} of its completions {FAULTS[name].clause} "
        f"(up from {generated[f'baseline_{name}']:.0%})"
        for name in generated.get("collapse", [])
        if FAULTS[name].severe == severe
    ]
    return " and ".join(clauses) or None


def has_hardly_moved(evaluation: Metrics) -> str | None:
    if "movement" in evaluation:
        moved = evaluation["movement"]
        return f"its log-probabilities changed by {moved:.1g} nats a token" if moved < _HARDLY_MOVED else None
    same = evaluation.get("generated", {}).get("unchanged", 0)
    return f"{same:.0%} of its completions are the same as before" if same >= _HARDLY_CHANGED else None


def trained_on(overlap: Mapping[str, int]) -> Iterator[str]:
    if any(overlap.values()):
        what = (
            f"{count(overlap['rows'], 'row')} that"
            if overlap["rows"]
            else f"{count(overlap['prompts'], 'row')} whose prompt"
        )
        yield (
            f"The held-out data has {what} it was trained on, so it may be rewarded for remembering."
            "\nHold out other rows, or leave that to --eval_fraction."
        )


def picked_the_checkpoint(run: History) -> Iterator[str]:
    if (
        run.options.get("load_best_model_at_end")
        and len(run.curve("eval_loss") or run.curve("eval_reward")) > 2
    ):
        yield (
            "The held-out rows picked the checkpoint, so they flatter it a little.\n"
            "Confirm it on other rows, with `preftune eval` or `preftune compare`."
        )


def replaced_weights(warnings: Iterable[str]) -> Metrics:
    return {"weights_replaced": True} if any(REPLACED_WEIGHTS in warning for warning in warnings) else {}


def _position(metrics: Metrics) -> Iterator[str]:
    share_a = metrics.get("share_a")
    if share_a is not None and abs(share_a - 0.5) >= _POSITION_BIAS and 2 * metrics["n"] >= _FEWEST_VERDICTS:
        yield (
            f"The judge follows position: it picks the {'first' if share_a > 0.5 else 'second'} completion "
            f"{max(share_a, 1 - share_a):.0%} of the time, where a fair one has 50%.\n"
            + (
                "Where its two orders disagree it counts as a tie. A stronger judge decides more pairs."
                if "judge" in metrics
                else "The metrics here average both orders, which cancels that; never ask it in one order. "
                "More training helps."
            )
        )


def both_less_likely(run: History) -> Iterator[str]:
    logged, beta = run.method_class.implicit_rewards(run.options), run.options.get("beta")
    if logged is None:
        return
    names, per_token, remedy = logged
    remedy = "change the loss" if run.options.get("loss_function") else remedy
    better, worse = (run.after[name] if name in run.after else _ends(run, name)[1] for name in names)
    usual = _USUAL_FALL if per_token else max(1, -_USUAL_FALL * _ends(run, "chosen_logp")[0] or _USUAL_NATS)
    if beta and max(better, worse) / beta < -usual:
        kinds = [name.removesuffix("_reward") for name in names]
        yield (
            f"Both completions are getting less likely: {kinds[0]} ones have lost {-better / beta:.3g} nats "
            f"{'a token' if per_token else 'each'}, and {kinds[1]} ones {-worse / beta:.3g}, so probability "
            "is moving to text outside the data.\n"
            f"If the completions have got worse, {remedy} or lower --learning_rate."
        )


def _overfitting(run: History) -> Iterator[str]:
    kept, (first, last) = run.summary.get("kept_step", math.inf), _ends(run, "loss")
    held_out = [(step, loss) for step, loss in run.curve("eval_loss") if step <= kept]
    if len(held_out) > 1 and last < first:
        (step, best), final = min(held_out, key=lambda point: point[1]), held_out[-1][1]
        if final > _WORSE_LOSS * best and final > _WORSE_LOSS * last:
            yield (
                f"It is over-fitting: the training loss fell to {last:.3f}, but the held-out loss rose from "
                f"{best:.3f} {f'after step {step}' if step else 'at the start'} to {final:.3f}.\n"
                "Add --load_best_model_at_end, lower --learning_rate, or add data."
            )


def _runaway_kl(run: History) -> Iterator[str]:
    kl, length, target = _ends(run, "kl")[1], _ends(run, "length")[1], run.options.get("adaptive_kl_target")
    if kl > _RUNAWAY_KL_PER_TOKEN * length or (target and kl > 2 * target):
        flag = getattr(run.method_class, "kl_flag", "")
        yield (
            f"The KL has run away: {kl:.1f} nats on completions of {length:.0f} tokens"
            f"{f', against a target of {target:g}' if target else ''}. The policy is far from the model "
            f"that it was.\nRead the samples. If they game the reward, raise {flag} or lower "
            "--learning_rate."
        )


def _reward_from_length(run: History) -> Iterator[str]:
    rewards, lengths = _ends(run, "reward"), _ends(run, "length")
    correlation = _rank_correlation(run)
    # Under a budget of tokens, completions can still grow in characters.
    if rewards[1] > rewards[0] and abs(correlation) >= _FOLLOWS_LENGTH:
        yield (
            "The reward rises with length alone: within a step, "
            f"{'longer' if correlation > 0 else 'shorter'} completions get more (rank correlation "
            f"{correlation:.2f}), and completions went from {lengths[0]:.1f} to {lengths[1]:.1f} tokens.\n"
            "Unless that is the aim, take length out of the reward."
        )


def _rank_correlation(run: History) -> float:
    """Between reward and characters, within each step, so that two unrelated trends do not make one."""
    from scipy.stats import spearmanr

    steps = defaultdict(list)
    for sample in (own for own in run.samples if "reward" in own):
        steps[sample["step"], sample["split"]].append((sample["reward"], len(sample["completion"].strip())))
    varied = [own for own in steps.values() if all(len(set(column)) > 1 for column in zip(*own, strict=True))]
    if sum(map(len, varied)) < 2 * _FEWEST_VERDICTS:
        return 0.0
    return fmean([spearmanr(own).statistic for own in varied], [len(own) for own in varied])


def _ends(run: History, name: str) -> tuple[float, float]:
    """A logged metric near the start and near the end, averaged so that one odd batch is no alarm."""
    values = [value for _, value in run.curve(name)] or [0.0]
    size = max(1, min(_STEPS_AVERAGED, len(values) // 2), len(values) // 10)
    return fmean(values[:size]), fmean(values[-size:])


@dataclass
class OnlineMonitor:
    """Warns during PPO and GRPO, once each, of a missing signal and of collapse."""

    warnings: dict[str, str] = field(default_factory=dict)
    first: list[dict[str, float]] = field(default_factory=list)
    latest: list[dict[str, float]] = field(default_factory=list)

    def observe(self, metrics: dict[str, float], constants: dict[str, float]) -> None:
        """`constants` are the rewards that gave all of the step's completions one number."""
        self.latest = [*self.latest, metrics][-_WINDOW:]
        if len(self.first) < _WINDOW:
            self.first.append(metrics | {f"constant/{name}": value for name, value in constants.items()})
            self._check_signal(metrics)
            self._check_constants(constants)
        else:
            self._check_collapse()

    def _check_signal(self, metrics: dict[str, float]) -> None:
        flat = [step.get("equal_groups", 0) >= _NEARLY_ALL for step in self.first]
        if metrics["cut_share"] >= _NEARLY_ALL and (flat[-1] or not metrics["updates"]):
            fate = "their rewards are equal" if metrics["updates"] else "are masked"
            self._warn(
                "signal",
                f"{metrics['cut_share']:.0%} of the completions are truncated by their budget, and {fate}, "
                "so there is little to learn from."
                f"\nRaise {_limits(metrics)}.",
            )
        elif len(flat) == _WINDOW and all(flat):
            self._warn(
                "signal",
                "nearly all compared completions get equal rewards, so there is little to learn from."
                "\nCheck the reward against samples.jsonl, or raise --temperature.",
            )

    def _check_constants(self, constants: dict[str, float]) -> None:
        for name, value in constants.items():
            if [step.get(f"constant/{name}") for step in self.first] == [value] * _WINDOW:
                self._warn(
                    f"constant/{name}",
                    f"the reward {name} gave {value:g} to every completion of the first {_WINDOW} steps, "
                    "so it teaches nothing.\nCheck it against samples.jsonl. Where a prompt is messages, a "
                    'function gets messages too: the text is completion[-1]["content"].',
                )

    def _check_collapse(self) -> None:
        first, latest = (
            {
                name: fmean(step[name] for step in steps)
                for name in ("reward", "entropy", "length", "repetition")
            }
            for steps in (self.first, self.latest)
        )
        signs = {
            "entropy": latest["entropy"] < first["entropy"] / 3,
            "length": latest["length"] < first["length"] / 4,
            "repetition": latest["repetition"] > first["repetition"] + 0.3,
        }
        if seen := [f"{name} from {first[name]:.2f} to {latest[name]:.2f}" for name in signs if signs[name]]:
            self._warn(
                "collapse",
                f"the text may be collapsing: reward has gone from {first['reward']:.2f} to "
                f"{latest['reward']:.2f}, but {' and '.join(seen)}.\n"
                "Read samples.jsonl. If so, raise the KL penalty or lower --learning_rate.",
            )

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self.warnings:
            self.warnings[kind] = text
            say("warning", text)
