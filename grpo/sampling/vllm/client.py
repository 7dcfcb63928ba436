"""HTTP calls to vLLM's server, and the patience with one that fails."""

import json
import math
import os
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.error import HTTPError

from grpo.console import Console
from grpo.errors import SamplerError, first_line
from grpo.sampling.vllm.engine import Drawn, Job

T = TypeVar("T")

MAX_CONCURRENT_REQUESTS = 256  # of one rank
TOKENS_PER_CHUNK = 32  # completions are streamed, so that a long one is not mistaken for a silent server
RETRY_SECONDS = 1.0
MAX_OUTAGES = 5  # in one batch, each with a timeout of its own. A request may be what crashes the server
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)


class Unavailable(Exception):
    """A failure that may pass."""


class Client:
    def __init__(self, url: str, timeout: float, console: Console) -> None:
        self.url, self.timeout, self.console = url, timeout, console
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy is for the internet
        self._chunks = 0  # of completions, received so far

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Call it until it succeeds, or until one outage has lasted for the timeout."""
        deadline, outages = 0.0, 0
        while True:
            chunks_before = self._chunks
            try:
                return attempt()
            except Unavailable as failure:
                has_worked_since = self._chunks > chunks_before
                if not outages or (has_worked_since and outages < MAX_OUTAGES):
                    deadline, outages = time.monotonic() + self.timeout, outages + 1
                    self.console.say(f"Waiting up to {self.timeout:g} s for the vLLM server at {self.url}: {failure}.")
                elif time.monotonic() > deadline:
                    raise SamplerError(
                        f"The vLLM server at {self.url} has failed for {self.timeout:g} s: {failure}. Start it with "
                        "`grpo serve`, check vllm_server_base_url, or raise vllm_server_timeout."
                    ) from None
            time.sleep(RETRY_SECONDS)

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._open(path, body, self.timeout) as response:
            return json.load(response)

    def complete(self, jobs: dict[int, Job], shared: dict[str, Any], results: dict[int, Drawn]) -> None:
        """Run the jobs concurrently, each with the fields in `shared`. `results` keeps those that succeed."""
        abandoned = threading.Event()

        def run(index: int) -> None:
            drawn = self._stream({"prompt": jobs[index].prompt_ids} | jobs[index].options | shared, abandoned)
            if not abandoned.is_set():
                results[index] = drawn

        progress = self._progress()
        with ThreadPool(min(len(jobs), MAX_CONCURRENT_REQUESTS) or 1) as pool:  # leaving it waits for no thread
            outcome = pool.map_async(run, jobs, chunksize=1)
            try:
                outcome.wait(self.timeout)
                while not outcome.ready():
                    progress, before = self._progress(), progress
                    if progress == before:
                        raise Unavailable(f"it has sampled no token for {self.timeout:g} s")
                    outcome.wait(self.timeout)
            finally:
                abandoned.set()
            outcome.get()

    def _progress(self) -> tuple[int, list[bytes]]:
        """It changes while the server samples, even if this rank's requests wait behind those of the others."""
        with self._open("/metrics", None, self.timeout) as response:
            return self._chunks, [line for line in response if line.startswith(b"vllm:generation_tokens_total")]

    def _stream(self, body: dict[str, Any], abandoned: threading.Event) -> Drawn:
        form = {"stream": True, "stream_interval": TOKENS_PER_CHUNK, "return_token_ids": True}
        drawn = Drawn([], [])
        with self._open("/v1/completions", body | form | {"return_tokens_as_token_ids": True}, None) as response:
            for line in response:
                if abandoned.is_set():
                    break
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise Unavailable(chunk["error"]["message"].rstrip("."))
                self._chunks += 1
                [choice] = chunk["choices"]
                drawn.token_ids.extend(choice["token_ids"])
                drawn.logprobs.extend(
                    math.nan if value is None else value for value in choice["logprobs"]["token_logprobs"]
                )
                if choice.get("finish_reason") in ("stop", "length"):
                    return drawn
        raise Unavailable("it broke off a completion")

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None, timeout: float | None) -> Iterator[Any]:
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with self._opener.open(request, timeout=timeout) as response:
                yield response
        except HTTPError as error:
            answer = f"it answers {path} with {error.code} {error.read(400).decode(errors='replace')}".strip()
            if error.code in RETRIED_STATUSES:
                raise Unavailable(answer) from None
            advice = "Set VLLM_API_KEY to its key." if error.code == 401 else "Check the command that started it."
            raise SamplerError(f"The server at {self.url} refuses the trainer: {answer}\n{advice}") from None
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            raise Unavailable(first_line(getattr(error, "reason", error))) from None
