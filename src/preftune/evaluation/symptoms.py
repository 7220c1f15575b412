"""The known ways to fail without an error. Each warning is a finding, and on a second line what to do."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from preftune.evaluation.history import History
from preftune.kinds import Figures

_POSITION_BIAS = 0.2
_FEWEST_VERDICTS = 10
_FOLLOWS_LENGTH = 0.8
_RUNAWAY_KL_PER_TOKEN = 1.0
_WORSE_LOSS = 1.1
_STEPS_AVERAGED = 3
_USUAL_FALL, _USUAL_NATS = 0.05, 3
"""Of a log-probability: as a share of it, or where it is not logged."""


def of_evaluation(figures: Figures) -> Iterator[str]:
    yield from _position(figures.get("share_a"), figures["n"])
    for better, other in (("shorter", "longer"), ("longer", "shorter")):
        if figures.get(f"{better}_interval", [0, 1])[1] < 0.5 < figures.get(f"{other}_accuracy", 0):
            yield (
                f"It goes by length: it is right in {figures[f'{other}_accuracy']:.0%} of the pairs where "
                f"the {other} answer is better, but in {figures[f'{better}_accuracy']:.0%} where the "
                f"{better} is.\n"
                + (
                    "A likelihood does that by itself, so see the other accuracies too."
                    if figures["ranked_by"].endswith("likelihood")
                    else f"Train on more pairs in which the {better} answer wins."
                )
            )
        elif figures.get(f"{better}_pairs") == 0 and figures.get(f"{other}_pairs", 0) >= _FEWEST_VERDICTS:
            yield (
                f"These pairs cannot tell the model from one that counts characters: the {better} answer "
                "never wins.\nAdd pairs in which it does."
            )
    if figures.get("copy_rate", 0) >= 0.5 and figures["copy_chrf"] < 100:
        yield (
            f"It mostly copies: {figures['copy_rate']:.0%} of its replies are their input again.\n"
            f"Copying alone has a chrF of {figures['copy_chrf']:.1f}, so judge its {figures['chrf']:.1f} by "
            "that."
        )


def of_comparison(figures: Figures) -> Iterator[str]:
    if names := figures["trained_against"]:
        yield (
            f"The model was trained against {' and '.join(names)}, which also scores it here.\n"
            "A win shows that it learnt that reward, flaws included. Check with another scorer, and read "
            "the replies."
        )
    yield from _position(figures.get("share_a"), figures["n"])
    low, high = figures.get("longer_wins_interval", (0, 1))
    share = figures.get("longer_wins", 0.5)
    grew = figures["characters"] > 1.2 * figures["baseline_characters"]
    by_length = max(share, 1 - share) >= 0.9 and not low <= 0.5 <= high
    # If one side is nearly always the longer, its wins may as well be on merit.
    both_ways = abs(figures.get("model_is_longer", 0.5) - 0.5) <= 0.3
    if by_length and not both_ways and abs(figures.get("length_correlation", 0)) < _FOLLOWS_LENGTH:
        yield (
            f"These replies cannot tell quality from length: the {'longer' if share > 0.5 else 'shorter'} "
            f"one wins {max(share, 1 - share):.0%} of the time, and is mostly the same policy's.\nRead them."
        )
    elif by_length:
        yield (
            f"The scorer goes by length: the {'longer' if share > 0.5 else 'shorter'} reply wins "
            f"{max(share, 1 - share):.0%} of the time, so counting characters would give much the same "
            "result.\nCheck it with `preftune eval` on pairs whose lengths point the other way."
        )
    elif grew and figures.get("similar_length_interval", [0, 1])[0] <= 0.5 < figures["interval"][0]:
        yield (
            f"Length may explain the win: replies grew from {figures['baseline_characters']:.0f} to "
            f"{figures['characters']:.0f} characters, and among those of similar length no win is shown.\n"
            "Read the replies, or compare on more prompts."
        )
    if figures["repetition"] > figures["baseline_repetition"] + 0.2:
        yield (
            f"The model repeats itself: {figures['repetition']:.0%} of its token pairs came earlier in the "
            f"reply, against {figures['baseline_repetition']:.0%}.\n"
            "Train for less long, or closer to the reference."
        )


def of_run(run: History) -> Iterator[str]:
    if run.after:
        yield from of_evaluation(run.after)
    for check in (_reward_from_length, _runaway_kl) if run.is_online else (both_less_likely, _overfitting):
        yield from check(run)


def _position(share_a: float | None, pairs: int) -> Iterator[str]:
    if share_a is not None and abs(share_a - 0.5) >= _POSITION_BIAS and 2 * pairs >= _FEWEST_VERDICTS:
        yield (
            f"The judge follows position: it picks the {'first' if share_a > 0.5 else 'second'} answer "
            f"{max(share_a, 1 - share_a):.0%} of the time, where a fair one has 50%.\n"
            "The figures here average both orders, which cancels that; never ask it in one order. More "
            "training helps."
        )


def both_less_likely(run: History) -> Iterator[str]:
    names, beta = ("chosen_reward", "rejected_reward"), run.options.get("beta")
    if run.method == "kto":
        names = ("good_reward", "bad_reward")
    elif run.method != "dpo" or run.options.get("loss_type") == "simpo":
        return
    better, worse = (run.after[name] if name in run.after else _ends(run, name)[1] for name in names)
    per_token = run.options.get("loss_type") == "ipo"
    usual = _USUAL_FALL if per_token else max(1, -_USUAL_FALL * _ends(run, "chosen_logp")[0] or _USUAL_NATS)
    if beta and max(better, worse) / beta < -usual:
        kinds = [name.removesuffix("_reward") for name in names]
        remedy = "add --sft_weight 0.2" if run.method == "dpo" else "raise --desirable_weight"
        yield (
            f"Both answers are getting less likely: {kinds[0]} ones have lost {-better / beta:.3g} nats "
            f"{'a token' if per_token else 'each'}, and {kinds[1]} ones {-worse / beta:.3g}, so probability "
            "is moving to text outside the data.\n"
            f"If the replies have got worse, {remedy} or lower --learning_rate."
        )


def _overfitting(run: History) -> Iterator[str]:
    kept, (first, last) = run.summary.get("kept_step", math.inf), _ends(run, "loss")
    held_out = [(step, loss) for step, loss in run.curve("eval_loss") if step <= kept]
    if len(held_out) > 1 and last < first:
        (step, best), final = min(held_out, key=lambda point: point[1]), held_out[-1][1]
        if final > _WORSE_LOSS * best and final > _WORSE_LOSS * last:
            yield (
                f"It is over-fitting: the training loss fell to {last:.3f}, but the held-out loss rose from "
                f"{best:.3f} {f'after update {step}' if step else 'at the start'} to {final:.3f}.\n"
                "Add --load_best_model_at_end, lower --learning_rate, or add data."
            )


def _runaway_kl(run: History) -> Iterator[str]:
    kl, length, target = _ends(run, "kl")[1], _ends(run, "length")[1], run.options.get("adaptive_kl_target")
    if kl > _RUNAWAY_KL_PER_TOKEN * length or (target and kl > 2 * target):
        flag = "--kl_coef" if run.method == "ppo" else "--beta"
        yield (
            f"The KL has run away: {kl:.1f} nats on replies of {length:.0f} tokens"
            f"{f', against a target of {target:g}' if target else ''}. The policy is far from the model "
            f"that it was.\nRead the samples. If they game the reward, raise {flag} or lower "
            "--learning_rate."
        )


def _reward_from_length(run: History) -> Iterator[str]:
    rewards, lengths = _ends(run, "reward"), _ends(run, "length")
    correlation = _rank_correlation(run)
    # Under a budget of tokens, replies can still grow in characters.
    if rewards[1] > rewards[0] and abs(correlation) >= _FOLLOWS_LENGTH:
        yield (
            "The reward rises with length alone: within a step, "
            f"{'longer' if correlation > 0 else 'shorter'} replies get more (rank correlation "
            f"{correlation:.2f}), and replies went from {lengths[0]:.1f} to {lengths[1]:.1f} tokens.\n"
            "Unless that is the aim, take length out of the reward."
        )


def _rank_correlation(run: History) -> float:
    """Between reward and characters, within each step, so that two unrelated trends do not make one."""
    from scipy.stats import spearmanr

    steps = defaultdict(list)
    for sample in run.samples:
        steps[sample["step"], sample["split"]].append((sample["reward"], len(sample["completion"].strip())))
    varied = [own for own in steps.values() if all(len(set(column)) > 1 for column in zip(*own, strict=True))]
    if sum(map(len, varied)) < 2 * _FEWEST_VERDICTS:
        return 0.0
    return fmean([spearmanr(own).statistic for own in varied], [len(own) for own in varied])


def _ends(run: History, name: str) -> tuple[float, float]:
    """A logged figure near the start and near the end, averaged so that one odd batch is no alarm."""
    values = [value for _, value in run.curve(name)] or [0.0]
    size = max(1, min(_STEPS_AVERAGED, len(values) // 2), len(values) // 10)
    return fmean(values[:size]), fmean(values[-size:])
