"""HTTP calls to one vLLM server. They run on an event loop, so that thousands can be open and any can be cancelled."""

import asyncio
import json
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any, TypeVar

import httpx2

from grpo.console import Console
from grpo.errors import SamplerError, first_line
from grpo.sampling.vllm.api_key import client_key
from grpo.sampling.vllm.engine import VllmOutput

T = TypeVar("T")

TOKENS_PER_CHUNK = 32  # completions are streamed, so that a long one is not mistaken for a silent server
RETRY_SECONDS = 1.0
MAX_OUTAGES = 5  # the outages of one request that each get a new timeout. The request may be what crashes the server
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
TOKEN_COUNTER = "vllm:generation_tokens_total"

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it would log a line for each completion


class Unavailable(SamplerError):
    """A failure that may be transient, and so is retried."""


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for a coroutine's result. An interrupted wait cancels it."""
    started = start(coroutine)
    try:
        return started.result()
    finally:
        started.cancel()


class Client:
    """Calls one server, and retries through outages and restarts."""

    def __init__(self, url: str, timeout: float, console: Console) -> None:
        self.url = url
        self.timeout = timeout
        self.console = console
        self._key = client_key(url)
        # With a transport of its own, the client takes no proxy from the environment. No connection is kept alive.
        transport = httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0))
        self._http = httpx2.AsyncClient(base_url=url, transport=transport, follow_redirects=True)
        self._is_paused = False
        self._chunks = 0  # how many chunks of completions have arrived
        self._counter: list[str] | None = None  # the server's own count of tokens, when it was last read
        self._progress_at = -math.inf
        self._said_at = -math.inf

    @contextmanager
    def excusing_silence(self) -> Iterator[None]:
        """Count no time in this context as a stall, since the trainer itself has paused the server."""
        self._is_paused = True
        try:
            yield
        finally:
            self._progress_at = time.monotonic()
            self._is_paused = False

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Call `attempt` until it succeeds, or until one outage has lasted for the timeout."""
        deadline = 0.0
        outages = 0
        chunks_before = self._chunks
        while True:
            try:
                return await attempt()
            except Unavailable as failure:
                has_worked_since = self._chunks > chunks_before
                chunks_before = self._chunks
                if not outages or (has_worked_since and outages < MAX_OUTAGES):
                    deadline = time.monotonic() + self.timeout
                    outages += 1
                    self._say_once_for_all_requests(failure)
                elif time.monotonic() > deadline:
                    raise SamplerError(
                        f"The vLLM server at {self.url} has failed for {self.timeout:g} s: {failure}. Start it with "
                        "`grpo serve`, check vllm_server_base_url, or raise vllm_server_timeout."
                    ) from None
            await asyncio.sleep(RETRY_SECONDS)

    async def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        async with self._open(path, body, self.timeout) as response:
            return json.loads(await response.aread())

    async def ask_workers(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of the worker extension on each of the server's workers. Arguments arrive as text."""
        answer = await self.call("/collective_rpc", {"method": method, "args": [str(each) for each in arguments]})
        return answer["results"]

    async def complete(self, body: dict[str, Any]) -> VllmOutput:
        """Run one completion, for as long as the server samples. This request may be queued behind other ranks'."""
        streaming = asyncio.ensure_future(self._stream(body))
        try:
            while True:
                done, _ = await asyncio.wait([streaming], timeout=self.timeout)
                if done:
                    return streaming.result()
                if await self._has_stalled():
                    raise Unavailable(f"it has sampled no token for {self.timeout:g} s")
        finally:
            streaming.cancel()

    async def _has_stalled(self) -> bool:
        if self._is_paused or time.monotonic() < self._progress_at + self.timeout:
            return False
        async with self._open("/metrics", None, self.timeout) as response:
            counter = [line async for line in response.aiter_lines() if line.startswith(TOKEN_COUNTER)]
        if counter != self._counter:
            self._counter = counter
            self._progress_at = time.monotonic()
        return time.monotonic() >= self._progress_at + self.timeout

    async def _stream(self, body: dict[str, Any]) -> VllmOutput:
        form = {
            "stream": True,
            "stream_interval": TOKENS_PER_CHUNK,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        output = VllmOutput([], [])
        has_ended = False
        async with self._open("/v1/completions", body | form, None) as response:
            async for event in httpx2.EventSource(response):
                if event.data == "[DONE]":
                    continue
                chunk = json.loads(event.data)
                if "error" in chunk:
                    raise Unavailable(chunk["error"]["message"].rstrip("."))
                self._chunks += 1
                self._progress_at = time.monotonic()
                [choice] = chunk["choices"]
                output.token_ids.extend(choice["token_ids"])
                logprobs = choice["logprobs"]["token_logprobs"]
                output.logprobs.extend(math.nan if value is None else value for value in logprobs)
                has_ended = choice.get("finish_reason") in ("stop", "length")
        if not has_ended:
            raise Unavailable("it broke off a completion")
        return output

    def _say_once_for_all_requests(self, failure: Unavailable) -> None:
        if time.monotonic() > self._said_at + self.timeout:
            self._said_at = time.monotonic()
            self.console.say(f"Waiting up to {self.timeout:g} s for the vLLM server at {self.url}: {failure}.")

    @asynccontextmanager
    async def _open(
        self, path: str, body: dict[str, Any] | None, timeout: float | None
    ) -> AsyncIterator[httpx2.Response]:
        method = "GET" if body is None else "POST"
        key = self._key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with self._http.stream(method, path, json=body, headers=headers, timeout=timeout) as response:
                if response.is_success:
                    yield response
                    return
                status = response.status_code
                text = (await response.aread())[:400].decode(errors="replace")
        except httpx2.TimeoutException:
            raise Unavailable(f"it has not answered {path} for {self.timeout:g} s") from None
        except (httpx2.RequestError, json.JSONDecodeError) as error:
            raise Unavailable(first_line(error).rstrip(".")) from None
        answer = f"it answers {path} with {status} {text}".strip()
        if status == 401:
            self._key = client_key(self.url)
            if self._key != key:
                raise Unavailable("it has started with a new key")
        if status in RETRIED_STATUSES:
            raise Unavailable(answer)
        advice = "Set VLLM_API_KEY to its key." if status == 401 else "Check the command that started it."
        raise SamplerError(f"The server at {self.url} refuses the trainer: {answer}\n{advice}")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start a loop for the servers' calls alone. Users' async rewards and tools have another, which they may block."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
