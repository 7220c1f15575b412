"""Options for where completions are sampled, and for what the policy talks to meanwhile."""

from dataclasses import dataclass
from typing import Annotated

from preftune.config.sampling import RewardOptions
from preftune.config.schema import About, Function, Functions, Location
from preftune.errors import PreftuneError

VLLM_API_KEY = "VLLM_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Sampling on a vLLM server"""

    use_vllm: Annotated[
        bool | None, About("without the next option, print the command that starts a server")
    ] = None
    vllm_server_base_url: Annotated[str | None, About("as in http://127.0.0.1:8000")] = None
    vllm_server_timeout: Annotated[float, About("seconds that one request may take", above=0)] = 1200.0
    vllm_sync_dir: Annotated[
        Location | None,
        About("a folder that the server sees too, for the weights (default: a temporary one)"),
    ] = None
    max_sampler_logp_gap: Annotated[
        float | None,
        About(
            "stop if the server's log-probabilities are further from ours, per token (default: ten times "
            "the first gap, from 0.02 to 0.2)",
            above=0,
        ),
    ] = None

    @property
    def server_url(self) -> str | None:
        """`--use_vllm False` sets a recipe's or a resumed run's server aside."""
        return None if self.use_vllm is False else self.vllm_server_base_url

    def check_server(self, *others: str) -> None:
        """`others` are further options that need a server."""
        url = self.vllm_server_base_url
        if url and not url.startswith(("http://", "https://")):
            raise PreftuneError(f"--vllm_server_base_url is {url}.", "Begin it with http:// or https://.")
        if url and "@" in url.split("/")[2]:
            raise PreftuneError(
                "--vllm_server_base_url has a password in it, which a run would save.", f"Set {VLLM_API_KEY}."
            )
        for name in ("vllm_server_timeout", "vllm_sync_dir", "max_sampler_logp_gap", *others):
            if getattr(self, name) != getattr(type(self), name) and not url and self.use_vllm is None:
                raise PreftuneError(f"--{name} is given, but no server.", "Add --vllm_server_base_url.")


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions(RewardOptions):
    """System prompt, tools and environments"""

    system_prompt: Annotated[str | None, About("a system turn to put in front of every prompt")] = None
    tools: Annotated[
        Functions | None, About("functions that the policy may call, as file.py:name; nothing is sandboxed")
    ] = None
    environment: Annotated[
        Function | None, About("a class with reset and step that answers and rewards, as file.py:Class")
    ] = None
    max_turns: Annotated[int, About("the policy's turns in an episode", at_least=1)] = 8
    tool_timeout: Annotated[float, About("seconds for a call of a tool or an environment", above=0)] = 60.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_turns", "tool_timeout"):
            if getattr(self, name) != getattr(EpisodeOptions, name) and not self.has_episodes:
                raise PreftuneError(
                    f"--{name} is given, but nothing answers the policy.", "Add --tools or --environment."
                )
        for name in ("system_prompt", "tools", "environment"):
            if getattr(self, name) and self.prompt_tokens:
                raise PreftuneError(
                    f"the opening of a text has no {'system turn' if name == 'system_prompt' else 'turns'}.",
                    f"Remove --{name} or --prompt_tokens.",
                )

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def reward_count(self) -> int:
        return super().reward_count + (self.environment is not None)
