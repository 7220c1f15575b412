"""The commands. Each is an options class and a function, shared by the command line and Python.

Heavy libraries are imported only when one runs, and only after its options and data have been checked.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from preftune.config.decoding import CompareOptions, GenerateOptions, PairsOptions
from preftune.config.inference import (
    CheckOptions,
    ConvertOptions,
    DemoOptions,
    EvalOptions,
    ExportOptions,
    KindOptions,
    ReportOptions,
    ScoreOptions,
)
from preftune.config.labelling import LabelOptions
from preftune.config.resolve import named_method, resolve
from preftune.config.schema import Setting, spellings
from preftune.config.serving import ChatOptions, ServeOptions
from preftune.config.sweeping import Sweep, SweepOptions, axes_of
from preftune.config.training import TrainCommandOptions
from preftune.console import console_settings
from preftune.data.examples import Demonstration
from preftune.errors import PreftuneError
from preftune.methods import METHODS
from preftune.methods.custom import load_method
from preftune.methods.dpo import DPO
from preftune.methods.grpo import GRPO
from preftune.methods.judge import Judge
from preftune.methods.kto import KTO
from preftune.methods.online_dpo import OnlineDPO
from preftune.methods.orpo import ORPO
from preftune.methods.ppo import PPO
from preftune.methods.reward import Reward
from preftune.methods.sft import SFT


@dataclass(frozen=True)
class Command:
    name: str
    options: type
    module: str
    summary: str

    def options_for(self, settings: Sequence[Setting]) -> type:
        """Those of `train` are declared by the class that the settings name."""
        method = named_method(settings) if self.options is TrainCommandOptions else None
        return self.options if method is None else load_method(method)

    def resolve(self, settings: Iterable[Setting], options: type | None = None) -> Any:
        """What only looks at data takes any recipe for training."""
        given, trainers = (
            list(settings),
            [own.options for own in COMMANDS.values() if own.module == "training"],
        )
        others = trainers if issubclass(self.options, KindOptions) else ()
        with console_settings(quiet=any(own.name == "quiet" and own.value is True for own in given)):
            return resolve(options or self.options_for(given), given, others)

    def run(self, options: Any) -> Any:
        return import_module(f"{__name__}.{self.module}").main(options)


class SweepCommand(Command):
    """It takes its own options, and all those of the method that it names."""

    def options_for(self, settings: Sequence[Setting]) -> type:
        own, others = self._parted(settings)
        if not any(setting.name == "method" for setting in own):
            return self.options
        command, named = _trainer_for(resolve(self.options, [s for s in own if s.name == "method"]).method)
        return command.options_for([*named, *others])

    def resolve(self, settings: Iterable[Setting], options: type | None = None) -> Sweep:
        own, others = self._parted(list(settings))
        chosen = resolve(SweepOptions, [setting for setting in own if setting.name != "over"])
        command, named = _trainer_for(chosen.method)
        # Resuming is the sweep's own: a method would take its options from the winner's folder.
        resume = spellings(command.options)["resume"]
        resuming = [s for s in others if s.name.replace("-", "_") in (resume.name, *resume.about.aliases)]
        others = [*named, *(setting for setting in others if not any(setting is s for s in resuming))]
        base = command.resolve(others)
        given = [s.value for s in own if s.name == "over" and s.value is not None]
        over = axes_of(given, type(base), by_loss=base.kinds[0] is Demonstration)
        if not over and not base.takes_steps:
            raise PreftuneError(
                "--fit_head only has no learning rate to search.",
                "Name what to search, as in --over num_hidden_layers=8,16.",
            )
        return Sweep(base, others, over, any(resume.parse(s.value) for s in resuming), chosen.json)

    def _parted(self, settings: Sequence[Setting]) -> tuple[list[Setting], list[Setting]]:
        own = ("method", "over", "json")
        return [s for s in settings if s.name in own], [s for s in settings if s.name not in own]


def _trainer_for(method: Any) -> tuple[Command, list[Setting]]:
    """With the setting that names a method of the user's own."""
    if not isinstance(method, str) or ":" in method:
        return COMMANDS["train"], [Setting("method", method)]
    if method not in METHODS:
        raise PreftuneError(
            f"there is no method {method} to sweep.", f"Give one of {', '.join(METHODS)}, or file.py:Class."
        )
    return COMMANDS[method], []


_COMMANDS = (
    Command("check", CheckOptions, "checking", "Say what some data holds, and what looks wrong."),
    Command("convert", ConvertOptions, "converting", "Write data in a plain layout."),
    Command("label", LabelOptions, "labelling", "Get votes on completions, from a judge or from people."),
    Command("sft", SFT, "training", "Fine-tune a policy on text or on good completions."),
    Command("reward", Reward, "training", "Train a reward model on pairs."),
    Command("judge", Judge, "training", "Train a model to say which of two completions is better."),
    Command("dpo", DPO, "training", "Train a policy on pairs, with DPO, IPO or SimPO."),
    Command("orpo", ORPO, "training", "Train a policy on pairs, without a reference."),
    Command("kto", KTO, "training", "Train a policy on completions labelled good or bad."),
    Command("ppo", PPO, "training", "Train a policy on prompts and any reward, with a value head."),
    Command("grpo", GRPO, "training", "Train a policy on prompts and any reward, with GRPO or RLOO."),
    Command(
        "online_dpo", OnlineDPO, "training", "Train with DPO on the policy's own pairs, ranked by a reward."
    ),
    Command("train", TrainCommandOptions, "training", "Train with a method of your own."),
    SweepCommand("sweep", SweepOptions, "sweeping", "Search a method's settings, and keep the best run."),
    Command("generate", GenerateOptions, "generating", "Add a policy's completion to every row."),
    Command("score", ScoreOptions, "scoring", "Add a model's scores to every row."),
    Command("eval", EvalOptions, "evaluating", "Measure a model on labelled data."),
    Command("pairs", PairsOptions, "pairing", "Make new pairs from a policy's own completions."),
    Command("compare", CompareOptions, "comparing", "Say whether one policy beats another."),
    Command("report", ReportOptions, "reporting", "Show one or more runs on one HTML page."),
    Command("chat", ChatOptions, "chatting", "Talk to a policy, or to two side by side."),
    Command("serve", ServeOptions, "serving", "Serve a reward model or a judge over HTTP."),
    Command("export", ExportOptions, "exporting", "Make a stand-alone model: a folder, Ollama's or GGUF."),
    Command(
        "demo", DemoOptions, "demonstrating", "Sample, rank, train and compare on distilgpt2, in minutes."
    ),
)
COMMANDS = {command.name: command for command in _COMMANDS}
