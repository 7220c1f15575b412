"""The sampler that asks a vLLM server, and checks that the server runs the policy's weights."""

import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from preftune.config.common import ModelOptions
from preftune.config.rollouts import ServerOptions
from preftune.data.trees import Item, Tokens, Tree
from preftune.errors import PreftuneError, ServerFailed
from preftune.generation.generator import Generated, Request, SamplerFactory, SamplingParams
from preftune.generation.local_sampler import make_local_sampler
from preftune.generation.server_weights import ServerWeights
from preftune.generation.vllm_client import REQUESTS_AT_A_TIME, VllmClient
from preftune.models.devices import choose_compute
from preftune.models.loading.spec import ModelSpec
from preftune.models.scoring.scorer import Scorer, score_tokens

T = TypeVar("T")

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM takes as its highest."""
_PROBE_ROWS, _PROBE_PROMPT, _PROBE_TOKENS = 4, 64, 16
_LOWEST_LIMIT, _HIGHEST_LIMIT, _TIMES_THE_FIRST_GAP = 0.02, 0.2, 10
_A_CLEAR_CHANGE = 0.01
"""Per token. Once the policy has moved so far, a server that has not moved a tenth as far is stale."""


class ServerSampler:
    """All processes call `sync`. Any one of them may then `generate`, also in a thread."""

    def __init__(
        self, client: VllmClient, options: ServerOptions, trains: bool, scorer: Scorer, spec: ModelSpec
    ) -> None:
        self._client, self._scorer, self._spec, self._trains = client, scorer, spec, trains
        self._on_main, self._limit = scorer.compute.distributed.on_main, options.max_sampler_logp_gap
        self._weights = ServerWeights(client, options.vllm_sync_dir)
        self.close = self._weights.close
        self._probe: list[Tree] = []
        self._earlier: tuple[Tensor, Tensor] | None = None

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Generated]]:
        def complete(request: Request) -> list[Generated]:
            prompt, n = request.prompt.prefix.tolist(), len(request.seeds)
            return self._client.complete(
                self._weights.name, prompt, n, request.max_new_tokens, params, self._spec.end_ids
            )

        completions = _side_by_side(complete, requests)
        if max(max(own.ids) for own in chain(*completions)) >= self._spec.vocabulary_size:
            raise self._other_weights("it has tokens that the model lacks")
        return completions

    def sync(self, prompts: Sequence[Tree]) -> None:
        """Send the weights, and compare both sides on short completions to the first `prompts` given."""
        self._on_main(self._send)
        self._probe = self._probe or self._on_main(partial(self._make_probe, prompts))
        ours, theirs = self._our_log_probs(), self._on_main(self._their_log_probs)
        self.require_close(_gap(ours, theirs))
        if self._earlier:
            moved, followed = _gap(ours, self._earlier[0]), _gap(theirs, self._earlier[1])
            if moved < _A_CLEAR_CHANGE:
                return
            if followed < moved / 10:
                raise self._other_weights(
                    f"training has moved the log-probabilities by {moved:.3f} a token, but not the server's"
                )
        self._earlier = ours, theirs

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
        info = self._spec.info
        if self._trains or info.live is not None or info.adapter is not None or info.revision:
            self._weights.send(self._scorer.model, self._scorer.compute)
        else:
            self._weights.point_at(info)

    def _make_probe(self, prompts: Sequence[Tree]) -> list[Tree]:
        room = min(self._client.max_model_len, self._spec.processor.config.max_length) - 1
        new = min(_PROBE_TOKENS, room // 2)
        short = [
            prompts[row % len(prompts)].prefix[-min(_PROBE_PROMPT, room - new) :]
            for row in range(_PROBE_ROWS)
        ]
        requests = [Request(Tree(ids, ()), new, [()]) for ids in short]
        return [
            Tree(request.prompt.prefix, (Tokens.of(own.ids, scored=True),))
            for request, (own,) in zip(requests, self.generate(requests, SamplingParams()), strict=True)
        ]

    def _our_log_probs(self) -> Tensor:
        scorer, temperature = self._scorer, self._scorer.temperature
        scorer.temperature = 1.0
        try:
            with scorer.patched():
                padded = score_tokens(scorer, self._probe).per_token
        finally:
            scorer.temperature = temperature
        return torch.cat(
            [row[: len(tree.branches[0])] for row, tree in zip(padded, self._probe, strict=True)]
        )

    def _their_log_probs(self) -> Tensor:
        def of_the_completion(tree: Tree) -> list[float]:
            return self._client.log_probs(self._weights.name, tree.paths()[0].ids.tolist())[
                len(tree.prefix) - 1 :
            ]

        return torch.tensor([*chain(*_side_by_side(of_the_completion, self._probe))])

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
    if spec.info.family != "decoder":
        raise PreftuneError("only decoders sample on a vLLM server.", "Add --use_vllm False.")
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
    if not rank:
        reloads = trains or getattr(options, "baseline", None) is not None
        return "VLLM_SERVER_DEV_MODE=1 " * reloads + shlex.join(words)
    highest = next((own for own in _LORA_RANKS if own >= rank), rank)
    words += ["--enable-lora", "--max-lora-rank", str(highest), "--max-loras", "2"]
    return f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {shlex.join(words)}"


def _lora_rank(options: Any, spec: ModelSpec) -> int:
    """0 for a whole model."""
    if spec.info.adapter is not None and not getattr(options, "merge_adapter", False):
        return getattr(spec.info.adapter, "r", 1)
    if not (getattr(options, "use_peft", False) or getattr(options, "merge_adapter", False)):
        return 0
    return (options.peft_config or {}).get("r", options.lora_r)


def _gap(log_probs: Tensor, others: Tensor) -> float:
    return float((log_probs - others).abs().mean())


def _side_by_side(work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    pool = ThreadPoolExecutor(REQUESTS_AT_A_TIME)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after a failure, the others are not waited for
