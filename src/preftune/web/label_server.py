"""The page on which people vote, and the routes behind it. One request is handled at a time."""

import json
import secrets
from html import escape
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from preftune.data.examples import Text
from preftune.data.transcripts import readable_turns
from preftune.errors import PreftuneError
from preftune.web.bodies import read_body
from preftune.web.label_queue import Current, LabelQueue
from preftune.web.markup import as_html, unescaped, visible

_LARGEST_REQUEST = 2**22
_LONGEST_NAME = 60
_OWN_HOSTS = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _name(text: str) -> str:
    name = " ".join(text.split())
    if not 0 < len(name) <= _LONGEST_NAME or visible(name) != name:
        raise ValueError(f"a name has 1 to {_LONGEST_NAME} characters, all of them visible")
    return name


class RaterBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rater: Annotated[str, AfterValidator(_name)]


class VoteBody(RaterBody):
    task: str
    choice: str
    edits: Annotated[list[str | None], Field(max_length=2)] = []


def make_app(queue: LabelQueue, rubric: str, token: str, *, open_locally: bool) -> FastAPI:
    """With `open_locally`, a browser on this machine gets the page without the token, which is inside it."""
    app, assets = FastAPI(openapi_url=None), files(__package__) / "label_page"

    def is_the_token(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    async def authorised(authorization: Annotated[str, Header()] = "") -> None:
        if not is_the_token(authorization.removeprefix("Bearer ")):
            raise HTTPException(401, "The token is missing or out of date. Open the link that label printed.")

    @app.get("/")
    async def page(request: Request) -> Response:
        # Another site can point its own name at 127.0.0.1, but its requests then carry that name.
        is_local = open_locally and request.url.hostname in _OWN_HOSTS
        if not (is_local or is_the_token(request.query_params.get("token", ""))):
            return Response("Open the whole link that preftune label printed.", 401, _HEADERS, "text/plain")
        before, after = (assets / "page.html").read_text(encoding="utf-8").split("{rubric}")
        html = before.replace("{token}", escape(token)) + as_html(rubric) + after
        return Response(html, headers=_HEADERS, media_type="text/html")

    @app.get("/page.js")
    async def script() -> Response:
        return Response((assets / "page.js").read_bytes(), headers=_HEADERS, media_type="text/javascript")

    @app.get("/page.css")
    async def style() -> Response:
        return Response((assets / "page.css").read_bytes(), headers=_HEADERS, media_type="text/css")

    @app.post("/next", dependencies=[Depends(authorised)])
    async def next_task(request: Request) -> dict[str, Any]:
        return _state(queue, queue.name_of((await read_body(request, RaterBody, _LARGEST_REQUEST)).rater))

    @app.post("/vote", dependencies=[Depends(authorised)])
    async def vote(request: Request) -> dict[str, Any]:
        body = await read_body(request, VoteBody, _LARGEST_REQUEST)
        rater = queue.name_of(body.rater)
        queue.vote(rater, body.task, body.choice, _checked_edits(body, queue, rater))
        return _state(queue, rater)

    @app.post("/undo", dependencies=[Depends(authorised)])
    async def undo(request: Request) -> dict[str, Any]:
        rater = queue.name_of((await read_body(request, RaterBody, _LARGEST_REQUEST)).rater)
        if not (last := queue.last_vote(rater)):
            raise HTTPException(409, "You have no vote to undo.")
        queue.undo(last)
        return _state(queue, rater)

    @app.exception_handler(PreftuneError)
    async def not_written(_: Request, error: PreftuneError) -> Response:
        return Response(
            json.dumps({"detail": f"{error.problem} {error.remedy}"}), 507, None, "application/json"
        )

    return app


def _checked_edits(body: VoteBody, queue: LabelQueue, rater: str) -> list[str | None]:
    """As they are to be saved. A vote that cannot be taken is refused."""
    if not (task := queue.task(body.task)):
        raise HTTPException(409, "That task is not in the data that is being labelled.")
    if queue.has_voted(rater, body.task):
        raise HTTPException(409, "You have voted on that one already, and that vote stands.")
    if body.choice not in queue.choices:
        raise HTTPException(422, f"The choice is one of {', '.join(queue.choices)}.")
    shown = task.completions[:: -1 if queue.is_swapped(rater, body.task) else 1]
    edited = [own for own, edit in zip(shown, body.edits, strict=False) if edit is not None]
    if len(body.edits) not in (0, len(shown)) or not all(isinstance(own, str) for own in edited):
        raise HTTPException(422, "Give an edit or null for each completion. Only plain text can be edited.")
    return [edit and unescaped(edit, str(own)) for own, edit in zip(shown, body.edits, strict=False)]


def _state(queue: LabelQueue, rater: str) -> dict[str, Any]:
    current = queue.current(rater)
    return {
        "rater": rater,
        "task": current and _task(current, swapped=queue.is_swapped(rater, current.entry.key)),
        "choices": queue.choices,
        "can_undo": queue.last_vote(rater) is not None,
        "progress": queue.progress(),
    }


def _task(current: Current, *, swapped: bool) -> dict[str, Any]:
    """Nothing in it says which model wrote what."""
    example, candidates = current.entry.task.example, current.entry.task.candidates[:: -1 if swapped else 1]
    tools = [{"role": "tools", "content": _as_code(example.tools)}] if example.tools else []
    return {
        "key": current.entry.key,
        "conversation": _turns(tools, "user") + (_turns(example.prompt, "user") if example.prompt else []),
        "completions": [
            {
                "turns": _turns(own.completion, "assistant"),
                "editable": isinstance(own.completion, str),
                "truncated": not own.finished,
            }
            for own in candidates
        ],
        "edits": [edit and visible(edit) for edit in current.edits] or [None] * len(candidates),
    }


def _turns(text: Text, role: str) -> list[dict[str, str]]:
    return [
        {
            "role": who.replace("_", " "),
            "text": visible(said),
            "html": as_html(f"```json\n{said}\n```" if who == "tool_call" else said),
        }
        for who, said in readable_turns(text, role)
    ]


def _as_code(value: Any) -> str:
    return f"```json\n{json.dumps(value, ensure_ascii=False, default=str)}\n```"
