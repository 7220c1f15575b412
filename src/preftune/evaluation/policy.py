"""A trained policy with the prompts that it is to complete."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from preftune.config.common import LanguageOptions
from preftune.config.decoding import DecodingOptions
from preftune.console import say
from preftune.data.examples import Example, Row, has_a_system_turn
from preftune.data.lazy import Keyed, mapped
from preftune.data.processors.prompts import completion_budgets, encode_prompts, require_room
from preftune.data.row_log import RowLog
from preftune.data.splits.split import Split
from preftune.data.trees import Item
from preftune.distributed import Distributed
from preftune.generation.episodes import Conversation
from preftune.generation.generator import Episode, Generator, Sample, SamplerFactory, SamplingParams, in_parts
from preftune.generation.server_sampler import ServerSampler, sampler_factory
from preftune.models.loading.info import ModelInfo, require_role
from preftune.models.loading.locating import locate_model
from preftune.models.loading.spec import ModelSpec, make_spec
from preftune.models.scoring.choice import load_scorer
from preftune.models.scoring.scorer import Scorer
from preftune.progress import progress
from preftune.rewards.combined import CombinedReward, RewardContext


@dataclass(frozen=True)
class PolicyGenerator:
    """Its weights are loaded when they are first needed, and go when it does."""

    options: DecodingOptions
    spec: ModelSpec
    budgets: range
    prompts: Mapping[int, Item]
    """Under the number of each one's row, which seeds its completions."""
    make_sampler: SamplerFactory
    conversation: Conversation

    @classmethod
    def of(cls, options: DecodingOptions, split: Split) -> Self:
        info, conversation = locate_model(options), Conversation.of(options)
        require_role(info, "policy")
        spec = make_spec(info, "policy", options, forms=conversation.forms(split.forms), training=False)
        conversation.format_for(spec)
        prompts = encode_prompts(
            split.examples, split.row_log, spec.processor, options, options.seed, conversation.pose
        )
        numbers = {row.key: number for number, row in enumerate(split.rows)}
        numbered = Keyed((numbers[prompt.example.row.key] for prompt in prompts), prompts)
        budgets = completion_budgets(options, spec.processor)
        make_sampler = sampler_factory(options, spec, [prompts], budgets[-1], trains=False)
        return cls(options, spec, budgets, numbered, make_sampler, conversation)

    def baseline(
        self, info: ModelInfo, split: Split, *, same_prompts: bool = False, **changes: Any
    ) -> "PolicyGenerator":
        """Another policy with the same prompts, budgets and random numbers, but with its own processor.

        Unless `same_prompts`, it makes them of the rows as in its training. `changes` are to its options.
        """
        require_role(info, "policy")
        tokenizer = self.options.tokenizer if _lacks_a_tokenizer(info) else None
        options = replace(replace(self.options, tokenizer=tokenizer), **changes)
        languages = _languages(self.spec)
        if not info.record and info.config.model_type == self.spec.info.config.model_type:
            options = replace(options, **languages)
        spec = make_spec(info, "policy", options, forms=self.conversation.forms(split.forms), training=False)
        self.conversation.format_for(spec)
        if spec.processor.config.src_lang and languages["src_lang"] and _languages(spec) != languages:
            say(
                "warning",
                "the two were trained with other languages; give both the same with --src_lang and "
                "--tgt_lang",
            )
        require_room(self.budgets[-1], spec.processor)
        row_log = RowLog(
            f"the prompts, as {info.name} reads them", split.row_log.skip_bad_rows, len(self.prompts)
        )
        own, examples = info.record.columns if info.record else split.columns, []
        remaking = own.makes_prompt and own != split.columns and not same_prompts
        opened = split.columns.opened_by(options.prompt_tokens)
        for example in self.examples:
            with row_log.reading(example.row):
                examples.append(self._posed_anew(own.remade(example, opened)) if remaking else example)
        items = spec.processor.encode(
            examples, row_log, drop_overlong=options.overlong == "drop", completion_budget=self.budgets[-1]
        )
        split.row_log.absorb(
            replace(row_log, noted={k: v for k, v in row_log.noted.items() if k not in split.row_log.noted})
        )
        trees: dict[Row, Item] = {item.example.row: item for item in items}
        prompts = {
            number: prompt._replace(tree=trees[prompt.example.row].tree)
            for number, prompt in self.prompts.items()
            if prompt.example.row in trees
        }
        return PolicyGenerator(options, spec, self.budgets, prompts, self.make_sampler, self.conversation)

    def _posed_anew(self, example: Example) -> Example:
        """A prompt that was made again may have lost its system turn, or kept it."""
        has_one = has_a_system_turn(example.prompt)
        return (replace(self.conversation, system_prompt=None) if has_one else self.conversation).pose(
            example
        )

    @property
    def examples(self) -> Sequence[Example]:
        return mapped(lambda number: self.prompts[number].example, list(self.prompts))

    @cached_property
    def scorer(self) -> Scorer:
        return load_scorer(self.spec.info, self.spec, self.options)

    @cached_property
    def generator(self) -> Generator:
        options = self.options
        temperature = 0 if options.greedy else options.temperature
        params = SamplingParams(
            temperature, options.top_k, options.top_p, options.num_beams, options.length_penalty
        )
        sampler = self.make_sampler(self.scorer, self.spec)
        if isinstance(sampler, ServerSampler):
            sampler.sync(mapped(lambda number: self.prompts[number].tree, list(self.prompts)))
        plain = Generator(sampler, self.spec, params, options.seed, self.budgets)
        return self.conversation.generator(plain, Distributed())

    def generate(
        self, numbers: Sequence[int], reward: CombinedReward | None
    ) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """Each row's completions in turn, with any rewards. A row without a prompt has none."""
        each = self.options.num_samples
        with progress("generating", len(numbers)) as advance:
            for part in in_parts(numbers, each):
                completions: dict[int, list[dict[str, Any]]] = {number: [] for number in part}
                if asked := [number for number in part if number in self.prompts]:
                    samples = self.generator.generate(
                        [self.prompts[number] for number in asked], asked, 0, each
                    )
                    rewards = reward(samples, RewardContext()) if reward else None
                    for place, sample in enumerate(samples):
                        completion = sample.as_dict() | {"sample": place % each, "ids": sample.completion.ids}
                        completion |= {"episode": sample.episode} if sample.episode else {}
                        completions[asked[place // each]].append(
                            completion | (rewards.of_completion(place) if rewards else {})
                        )
                yield from completions.items()
                advance(len(part), "")

    def rescored(
        self, number: int, completions: list[dict[str, Any]], reward: CombinedReward
    ) -> list[dict[str, Any]]:
        samples = [
            Sample.of(self.prompts[number], self.spec.processor, completion["ids"]).in_episode(
                Episode(*completion["episode"]) if "episode" in completion else None
            )
            for completion in completions
        ]
        rewards = reward(samples, RewardContext())
        return [completion | rewards.of_completion(place) for place, completion in enumerate(completions)]


def _lacks_a_tokenizer(info: ModelInfo) -> bool:
    return info.live is not None and not info.live.name_or_path


def _languages(spec: ModelSpec) -> dict[str, Any]:
    return {name: getattr(spec.processor.config, name) or None for name in LanguageOptions.__annotations__}
