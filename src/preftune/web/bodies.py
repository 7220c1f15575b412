"""A request's JSON body, of a limited size."""

import json
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

Body = TypeVar("Body", bound=BaseModel)

CLIENT_LEFT = 499


async def read_body(request: Request, kind: type[Body], limit: int) -> Body:
    """FastAPI would read a body of any size before it looks at it."""
    content = bytearray()
    try:
        async for part in request.stream():
            content += part
            if len(content) > limit:
                raise HTTPException(413, f"The request is over {limit:,} bytes. Send fewer or shorter texts.")
        return kind.model_validate_json(content)
    except ClientDisconnect:
        raise HTTPException(CLIENT_LEFT) from None
    except ValidationError as error:
        first = error.errors()[0]
        place = f"{first['loc'][0]}: " if first["loc"] else ""
        fields = json.dumps([name for name, own in kind.model_fields.items() if own.is_required()])
        raise HTTPException(422, f"{place}{first['msg']}. Send a JSON object with {fields}.") from None
