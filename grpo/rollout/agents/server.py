"""The endpoint. It listens on loopback, and hands each call to the rollout whose key the call has."""

import asyncio
import json
import os
import socket
import threading
import weakref
from collections.abc import AsyncIterator
from functools import partial
from typing import Any
from urllib.request import getproxies

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from grpo.data.messages import well_formed
from grpo.rollout import event_loop
from grpo.rollout.agents.calls import ModelCall, PendingCall, Refusal
from grpo.rollout.agents.chat_completions import ChatBody
from grpo.rollout.agents.responses import ResponsesBody
from grpo.rollout.agents.session import Session
from grpo.runtime.network import LOOPBACK

MODEL_NAME = "policy"
MAX_REQUEST_BYTES = 2**24
BLOCKED_SECONDS = 5.0
HEARTBEAT_SECONDS = 1.0
APIS: dict[str, type[ChatBody | ResponsesBody]] = {"chat/completions": ChatBody, "responses": ResponsesBody}
BLOCKS_THE_LOOP = (
    "An async agent has made a blocking call, which halts all other rollouts. Use AsyncOpenAI, or make the agent a "
    "plain function."
)


class Endpoint:
    """A server on a thread of its own, which stops when this object is freed."""

    def __init__(self) -> None:
        self.sessions: dict[str, Session] = {}  # by key
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.base_url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"
        app = Starlette(routes=[Route("/{path:path}", partial(_respond, self.sessions), methods=["GET", "POST"])])
        # A connection that the server closes while a client reuses it would lose a call, so idle ones stay open.
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_keep_alive=3600)
        server = uvicorn.Server(config)
        threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True).start()
        weakref.finalize(self, setattr, server, "should_exit", True)
        _bypass_proxies()


def _bypass_proxies() -> None:
    """Keep the agents' clients from sending their calls, and their keys, to a proxy that the environment names."""
    proxies = getproxies()
    bypassed = proxies.pop("no", "")
    if proxies and bypassed != "*" and LOOPBACK not in bypassed.split(","):
        os.environ["no_proxy"] = f"{bypassed},{LOOPBACK}".lstrip(",")


async def _respond(sessions: dict[str, Session], request: Request) -> Response:
    session = sessions.get(request.headers.get("authorization", "").removeprefix("Bearer "))
    if session is None:
        message = "The key is not that of a running rollout. Give the client the `api_key` that the agent is passed."
        return _error(Refusal(message, code="invalid_api_key", status=401))
    path = request.path_params["path"].removeprefix("v1/")
    if path == "models":
        model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "grpo"}
        return JSONResponse({"object": "list", "data": [model]})
    try:
        body, call = await _read(request, path, session)
    except Refusal as refusal:
        session.submit(PendingCall(refusal))  # so that the rollout knows of it
        return _error(refusal)
    except ClientDisconnect:
        return Response(status_code=400)
    pending = PendingCall(call)
    session.submit(pending)
    rejection = await asyncio.shield(asyncio.wrap_future(pending.acceptance))
    if rejection:
        return _error(rejection)
    media_type = "text/event-stream" if body.stream else "application/json"
    return StreamingResponse(_answer(body, pending, session), media_type=media_type)


async def _read(request: Request, path: str, session: Session) -> tuple[ChatBody | ResponsesBody, ModelCall]:
    if path not in APIS:
        raise Refusal(f"The trainer's endpoint serves {' and '.join(APIS)}, and not {path!r:.60}.", status=404)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_REQUEST_BYTES:
            raise Refusal(f"A call may have at most {MAX_REQUEST_BYTES // 2**20} MiB.", status=413)
    is_blocking_client = request.headers.get("x-stainless-async") == "false"  # OpenAI's clients say so
    if session.is_async and is_blocking_client and await asyncio.to_thread(event_loop.is_blocked, BLOCKED_SECONDS):
        raise Refusal(BLOCKS_THE_LOOP)
    try:
        given = json.loads(well_formed(json.dumps(json.loads(data), ensure_ascii=False)))
        body = APIS[path](**{name: value for name, value in given.items() if value is not None})
        return body, body.read(session.stored_responses)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(f"{first['loc'][0]}: {first['msg']}.", str(first["loc"][0])) from None
    except KeyError as error:
        raise Refusal(f"A message or one of its parts lacks the key {error}.", "messages") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Refusal("The call is not JSON in the form of OpenAI's API.") from None


async def _answer(body: ChatBody | ResponsesBody, pending: PendingCall, session: Session) -> AsyncIterator[str]:
    """Yield the response. Until it is sampled, yield blank lines, so that the client's read does not time out."""
    sampled = asyncio.shield(asyncio.wrap_future(pending.answer))
    while not (await asyncio.wait([sampled], timeout=HEARTBEAT_SECONDS))[0]:
        yield "\n"
    answer = sampled.result()
    if isinstance(answer, Refusal):
        yield _event(None, answer.body) if body.stream else json.dumps(answer.body)
        return
    response = body.response(answer, session.stored_responses)
    yield "".join(_event(*event) for event in body.events(response)) if body.stream else json.dumps(response)


def _event(name: str | None, data: Any) -> str:
    header = f"event: {name}\n" if name else ""
    return f"{header}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def _error(refusal: Refusal) -> Response:
    return JSONResponse(refusal.body, refusal.status)
