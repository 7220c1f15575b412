"""The sampler that asks a vLLM server, and checks that the server runs the policy's weights."""

import shlex
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from preftune.config.common import ModelOptions
from preftune.config.rollouts import ServerOptions
from preftune.console import say
from preftune.data.trees import Ids, Item, Tokens, Tree
from preftune.errors import PreftuneError, ServerFailed
from preftune.generation.background import start_call
from preftune.generation.generator import Generated, Request, SamplerFactory, SamplingParams
from preftune.generation.local_sampler import make_local_sampler
from preftune.generation.server_weights import ServerWeights
from preftune.generation.vllm_client import REQUESTS_AT_A_TIME, VllmClient
from preftune.models.devices import choose_compute
from preftune.models.loading.info import ModelInfo
from preftune.models.loading.locating import locate_reference
from preftune.models.loading.spec import ModelSpec
from preftune.models.scoring.scorer import Scorer, score_tokens

T = TypeVar("T")

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM takes as its highest."""
_PROBE_ROWS, _PROBE_PROMPT, _PROBE_TOKENS = 4, 64, 16
_LOWEST_LIMIT, _HIGHEST_LIMIT, _TIMES_THE_FIRST_GAP = 0.02, 0.2, 10
_A_CLEAR_CHANGE = 0.01
"""Per token. Once the policy has moved so far, a server that has not moved a tenth as far is stale."""


class _Probe(NamedTuple):
    """The server's greedy tokens, [rows, tokens], with each side's log-probabilities of them."""

    ids: Tensor
    ours: Tensor
    theirs: Tensor


class ServerSampler:
    """All processes call `sync`. Any one of them may then `generate`, also in a thread."""

    def __init__(
        self, client: VllmClient, options: ServerOptions, trains: bool, scorer: Scorer, spec: ModelSpec
    ) -> None:
        self._client, self._scorer, self._spec, self._trains = client, scorer, spec, trains
        self._on_main, self._limit = scorer.compute.distributed.on_main, options.max_sampler_logp_gap
        self._weights = ServerWeights(client, options.vllm_sync_dir)
        self._probe_prompts: list[Ids] = []
        self._earlier: _Probe | None = None

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        return self._generate(requests, params, self._spec.end_ids)

    def sync(self, prompts: Sequence[Tree]) -> None:
        """Send the weights, and compare both sides on short completions to the first `prompts` given."""
        self._on_main(self._send)
        self._probe_prompts = self._probe_prompts or [
            prompts[row % len(prompts)].prefix for row in range(_PROBE_ROWS)
        ]
        now, earlier = self._probe(), self._earlier
        self.require_close(_gap(now.ours, now.theirs))
        # A server that now writes other tokens has plainly moved.
        if earlier and (same := (now.ids == earlier.ids).cumprod(1).bool()).float().mean() >= 1 / 2:
            moved, followed = (
                _gap(now.ours[same], earlier.ours[same]),
                _gap(now.theirs[same], earlier.theirs[same]),
            )
            if moved < _A_CLEAR_CHANGE:
                return
            if followed < moved / 10:
                raise self._other_weights(
                    f"training has moved the log-probabilities by {moved:.3f} a token, but not the server's"
                )
        self._earlier = now

    def close(self) -> None:
        self._weights.close()
        self._client.close()

    def require_close(self, gap: float) -> None:
        """The mean absolute difference per token between the server's log-probabilities and ours."""
        limit = self._limit or _HIGHEST_LIMIT
        if not gap <= limit:
            raise self._other_weights(
                f"its log-probabilities are {gap:.3f} a token from ours, "
                f"where --max_sampler_logp_gap is {limit:.3g}"
            )
        self._limit = self._limit or min(_HIGHEST_LIMIT, max(_LOWEST_LIMIT, _TIMES_THE_FIRST_GAP * gap))

    def _send(self) -> None:
        info, weights = self._spec.info, self._weights
        adapted = any(isinstance(module, BaseTunerLayer) for module in self._scorer.model.modules())
        if _is_as_its_files(info) and not self._probe_prompts and (adapted or not self._trains):
            base = info.weights[0]
            if self._trains and not weights.was_started_with(base):  # another machine may have another path
                say("warning", f"the server was started with {self._client.loaded_from}, and not with {base}")
            else:
                weights.point_at(base)
        if adapted or self._trains or not _is_as_its_files(info):
            weights.send(self._scorer.model, self._scorer.compute)

    def _generate(
        self, requests: Sequence[Request], params: SamplingParams, end_ids: list[int]
    ) -> list[list[Generated]]:
        def complete(request: Request) -> list[Generated]:
            prompt, n = request.prompt.prefix.tolist(), len(request.seeds)
            return self._client.complete(
                self._weights.name, prompt, n, request.max_new_tokens, params, end_ids
            )

        completions = _side_by_side(complete, requests)
        if max(max(own.ids) for own in chain(*completions)) >= self._spec.vocabulary_size:
            raise self._other_weights("it has tokens that the model lacks")
        return completions

    def _probe(self) -> _Probe:
        """By generating, since `prompt_logprobs` under LoRA crashes vLLM 0.32 on a CPU."""
        room = min(self._client.max_model_len, self._spec.processor.config.max_length) - 1
        new = min(_PROBE_TOKENS, room // 2)
        prompts = [ids[-min(_PROBE_PROMPT, room - new) :] for ids in self._probe_prompts]
        requests = [Request(Tree(ids, ()), new, [()]) for ids in prompts]
        greedy = [*chain(*self._on_main(partial(self._generate, requests, SamplingParams(0), [])))]
        trees = [
            Tree(ids, (Tokens.of(own.ids, scored=True),)) for ids, own in zip(prompts, greedy, strict=True)
        ]
        scorer, temperature = self._scorer, self._scorer.temperature
        scorer.temperature = 1.0
        try:
            with scorer.patched():
                ours = score_tokens(scorer, trees).per_token
        finally:
            scorer.temperature = temperature
        theirs = torch.tensor([own.sampler_outputs for own in greedy])[:, 0]
        return _Probe(torch.tensor([own.ids for own in greedy]), ours, theirs)

    def _other_weights(self, evidence: str) -> ServerFailed:
        client = self._client
        return ServerFailed(
            f"{client.url} (started with {client.loaded_from}) does not sample from this policy: {evidence}.",
            client.how_to_start,
        )


def sampler_factory(
    options: Any, spec: ModelSpec, prompts: Sequence[Sequence[Item]], budget: int, *, trains: bool
) -> SamplerFactory:
    """A server is asked at once, before any weights are loaded."""
    if not isinstance(options, ServerOptions) or not (options.use_vllm or options.server_url):
        return make_local_sampler
    _require_servable(options, spec, trains=trains)
    how = f"Start a server so:\n$ {server_command(options, spec, trains=trains)}"
    if not options.server_url:
        raise PreftuneError(
            "--use_vllm is given, but no server.",
            f"{how}\nThen add --vllm_server_base_url http://127.0.0.1:8000",
        )
    client = VllmClient(options.server_url, options.vllm_server_timeout, how)
    if (
        tokens := budget + max((len(item.tree.prefix) for item in chain(*prompts)), default=1)
    ) > client.max_model_len:
        raise PreftuneError(
            f"a prompt and its budget have {tokens:,} tokens, but the server takes {client.max_model_len:,}.",
            how,
        )
    return partial(ServerSampler, client, options, trains)


def server_command(options: Any, spec: ModelSpec, *, trains: bool) -> str:
    assert isinstance(options, ModelOptions)
    (model, revision), rank = spec.info.weights, _lora_rank(options, spec)
    flags = {
        "revision": revision,
        "tokenizer": options.tokenizer if isinstance(options.tokenizer, str) else None,
    }
    flags |= {"host": "127.0.0.1", "port": "8000", "dtype": choose_compute(options).dtype_name}
    flags |= {"max-model-len": str(spec.processor.config.max_length)}
    flags |= {"logprobs-mode": "processed_logprobs", "generation-config": "vllm"}
    words = [
        "vllm",
        "serve",
        model,
        *chain(*((f"--{name}", value) for name, value in flags.items() if value)),
    ]
    words += ["--trust-remote-code"] * options.trust_remote_code
    baseline = getattr(options, "baseline", None)
    if isinstance(baseline, str) and baseline != model:
        rank = max(rank, getattr(locate_reference(baseline, spec.info).adapter, "r", 0))
    whole = not _lora_rank(options, spec) and (trains or not _is_as_its_files(spec.info))
    variables = ["VLLM_SERVER_DEV_MODE=1"] * (whole or baseline not in (None, model))
    if rank:
        highest = next((own for own in _LORA_RANKS if own >= rank), rank)
        words += ["--enable-lora", "--max-lora-rank", str(highest), "--max-loras", "2"]
        variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    return shlex.join([*variables, *words])


def _is_as_its_files(info: ModelInfo) -> bool:
    """Whether the model, or an adapter's base, can be named to a server."""
    return info.live is None and not info.weights[1]


def _require_servable(options: Any, spec: ModelSpec, *, trains: bool) -> None:
    if spec.info.family != "decoder":
        raise PreftuneError("only decoders sample on a vLLM server.", "Add --use_vllm False.")
    if getattr(options, "merge_adapter", False):
        raise PreftuneError(
            "a server would lack the adapter that --merge_adapter merges.",
            "Merge it with `preftune export`, and start from that folder with --use_peft.",
        )
    adapter, is_new = spec.info.adapter, trains and options.use_peft and spec.info.adapter is None
    if getattr(adapter, "trainable_token_indices", None) or (is_new and spec.foreign_template):
        raise PreftuneError(
            "this adapter also trains the chat template's tokens, which vLLM cannot load.",
            "Teach the template with `preftune sft`, merge it with `preftune export`, and start from that.",
        )


def _lora_rank(options: Any, spec: ModelSpec) -> int:
    """0 for a whole model."""
    if spec.info.adapter is not None:
        return getattr(spec.info.adapter, "r", 1)
    return (options.peft_config or {}).get("r", options.lora_r) if getattr(options, "use_peft", False) else 0


def _gap(log_probs: Tensor, others: Tensor) -> float:
    return float((log_probs - others).abs().mean())


def _side_by_side(work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Unlike a pool's threads, these do not hold up the exit. After a failure, no more are begun."""
    waiting, results = deque(enumerate(items)), dict[int, T]()

    def take_turns() -> None:
        while True:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            results[place] = work(item)

    try:
        for worker in as_completed([start_call(take_turns) for _ in items[:REQUESTS_AT_A_TIME]]):
            worker.result()
    finally:
        waiting.clear()
    return [results[place] for place in range(len(items))]
