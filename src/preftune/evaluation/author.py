"""A trained policy with the prompts that it is to answer, and the rewards for its replies."""

from collections import defaultdict
from typing import Any

from preftune.data.examples import Row
from preftune.data.prompts import encode_prompts, reply_budgets
from preftune.data.split import Split
from preftune.models.beams import BeamSearch
from preftune.models.blueprint import Blueprint, draw_up
from preftune.models.devices import choose_compute
from preftune.models.loading import load_trained
from preftune.models.locating import locate_model
from preftune.models.origin import require_role, unwrap
from preftune.models.probe import choose_sampler
from preftune.models.sampling import Distribution, Sampler
from preftune.models.writer import Writer
from preftune.options.inference import GenerateOptions
from preftune.rewards.base import Occasion
from preftune.rewards.panel import Panel


class Author:
    def __init__(self, options: GenerateOptions, split: Split) -> None:
        origin = locate_model(options)
        require_role(origin, "policy")
        blueprint = draw_up(origin, "policy", options, forms=split.forms, training=False)
        prompts = encode_prompts(split.examples, split.ledger, blueprint.feeder, options, options.seed)
        split.ledger.report("data")
        self._prompts, self._each = {prompt.example.row: prompt for prompt in prompts}, options.num_samples
        examples = [prompt.example for prompt in prompts]
        self._panel = Panel(options, split.columns, examples, self._each) if options.reward_count else None
        budgets = reply_budgets(options, blueprint.feeder)
        self._writer = Writer(_sampler(blueprint, options), blueprint, options.seed, budgets)

    def answer(self, rows: dict[int, Row]) -> dict[Row, list[dict[str, Any]]]:
        """The replies to those of the numbered rows that have a prompt."""
        prompts = {number: self._prompts[row] for number, row in rows.items() if row in self._prompts}
        if not prompts:
            return {}
        samples = self._writer.write(list(prompts.values()), list(prompts), 0, self._each)
        rewards = self._panel.reward(samples, Occasion()) if self._panel else None
        answers = defaultdict(list)
        for place, sample in enumerate(samples):
            reply = sample.as_dict() | {"sample": place % self._each}
            answers[sample.example.row].append(reply | (rewards.of_reply(place) if rewards else {}))
        return answers


def _sampler(blueprint: Blueprint, options: GenerateOptions) -> Sampler:
    compute = choose_compute(options)
    model = unwrap(load_trained(blueprint.origin, blueprint, options, compute).eval())
    if options.num_beams > 1:
        return BeamSearch(model, compute, blueprint.end_ids, options.num_beams, options.length_penalty)
    temperature = 0 if options.do_sample is False else options.temperature
    return choose_sampler(model, blueprint, compute, Distribution(temperature, options.top_k, options.top_p))
