"""A reward model or a judge behind HTTP. Requests that wait together are scored together."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from preftune.config.serving import API_KEY, ServeOptions
from preftune.console import say
from preftune.errors import BadRow, PreftuneError, described
from preftune.evaluation.loaded import LoadedScorer
from preftune.models.loading.weights import fingerprint
from preftune.naming import short_name
from preftune.web.bodies import CLIENT_LEFT, read_body

Messages = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
"""Here and below: millions of wrong entries would otherwise make as many errors."""

_COMPLETIONS_AT_A_TIME = 128
_MOST_FOR_A_JUDGE = 16
"""It is asked about every two of them."""
_COPIES_OF_THE_LARGEST = 4


class ScoreBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str | Messages | dict[str, Any]
    completions: Annotated[list[str | Messages], Field(fail_fast=True)]
    as_given: bool = False
    """The prompt has the model's template and prefix already."""


class RerankBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: str
    documents: Annotated[list[str], Field(fail_fast=True)]
    top_n: PositiveInt | None = None
    return_documents: bool = True
    model: str | None = None
    """Clients send it in any case. There is only one."""


@dataclass
class _Job:
    request: Request
    body: ScoreBody
    result: asyncio.Future[dict[str, Any] | HTTPException] = field(default_factory=asyncio.Future)


def make_app(scorer: LoadedScorer, options: ServeOptions, key: str) -> FastAPI:
    queue: asyncio.Queue[_Job] = asyncio.Queue(options.max_queue)
    most = (
        min(options.max_completions, _MOST_FOR_A_JUDGE)
        if scorer.spec.role == "judge"
        else options.max_completions
    )
    about = {
        "model": short_name(scorer.spec.info.name, scorer.spec.role),
        "role": scorer.spec.role,
        "fingerprint": fingerprint(scorer.model),
        "max_length": scorer.spec.processor.config.max_length,
        "columns": asdict(scorer.columns) if scorer.spec.info.record else None,
        "language_columns": scorer.spec.processor.config.language_columns,
        "joins_strings": scorer.spec.processor.continues(""),
        "max_completions": most,
        "max_request_bytes": options.max_request_bytes,
    }

    @asynccontextmanager
    async def working(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(_work(scorer, queue))
        yield  # uvicorn lets the open requests end first
        worker.cancel()

    async def authorised(authorization: Annotated[str, Header()] = "") -> None:
        if key and not secrets.compare_digest(authorization.encode(), f"Bearer {key}".encode()):
            raise HTTPException(
                401, f"The key is missing or wrong. Send the server's {API_KEY} as a Bearer token."
            )

    async def scored(request: Request, body: ScoreBody) -> dict[str, Any]:
        if (size := len(body.completions)) > most:
            raise HTTPException(413, f"There are {size:,} completions. Send at most {most:,} at a time.")
        # The prompt is tokenised with each completion, or for a judge with each two in both orders.
        copies = size * (size - 1) if scorer.spec.role == "judge" else size
        if len(str(body.prompt)) * copies > _COPIES_OF_THE_LARGEST * options.max_request_bytes:
            raise HTTPException(413, "The prompt is too long for so many completions. Send fewer at a time.")
        if queue.full():
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        queue.put_nowait(job := _Job(request, body))
        if isinstance(result := await job.result, HTTPException):
            raise result
        return result

    app = FastAPI(title="preftune", lifespan=working, openapi_url=None)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", **about, "waiting": queue.qsize()}

    @app.post("/score", dependencies=[Depends(authorised)])
    async def score(request: Request) -> dict[str, Any]:
        return await scored(request, await read_body(request, ScoreBody, options.max_request_bytes))

    @app.post("/v1/rerank", dependencies=[Depends(authorised)])
    async def rerank(request: Request) -> dict[str, Any]:
        body = await read_body(request, RerankBody, options.max_request_bytes)
        found = await scored(request, ScoreBody(prompt=body.query, completions=[*body.documents]))
        results = [
            {"index": index, "relevance_score": value}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index, value in sorted(enumerate(found["scores"]), key=lambda entry: -entry[1])
        ]
        return {"model": about["model"], "results": results[: body.top_n], "truncated": found["truncated"]}

    return app


async def _work(scorer: LoadedScorer, queue: asyncio.Queue[_Job]) -> None:
    """It never waits for a batch to fill: what arrives during one batch makes the next."""
    while True:
        jobs = [await queue.get()]
        while not queue.empty() and sum(len(job.body.completions) for job in jobs) < _COMPLETIONS_AT_A_TIME:
            jobs.append(queue.get_nowait())
        wanted = [job for job in jobs if not await job.request.is_disconnected()]
        results = iter(await asyncio.to_thread(_score, scorer, wanted))
        for job in jobs:
            result = next(results) if any(job is own for own in wanted) else HTTPException(CLIENT_LEFT)
            if not job.result.done():
                job.result.set_result(result)


def _score(scorer: LoadedScorer, jobs: list[_Job]) -> list[dict[str, Any] | HTTPException]:
    """If a batch fails, each half is tried alone, so that a request fails only for its own fault."""
    try:
        requests = [scorer.prepare(**dict(job.body)) for job in jobs]
        results = zip(scorer.score_together(requests), requests, strict=True)
        return [{"scores": scores, "truncated": request.truncated} for scores, request in results]
    except Exception as error:  # the worker must outlive any request
        if len(jobs) > 1:
            return _score(scorer, jobs[: len(jobs) // 2]) + _score(scorer, jobs[len(jobs) // 2 :])
        if isinstance(error, BadRow):
            return [HTTPException(422, f"{error.problem} {error.remedy}.")]
        problem = error.problem if isinstance(error, PreftuneError) else described(error)
        say("warning", f"a request failed: {problem}")
        return [HTTPException(500, problem)]
