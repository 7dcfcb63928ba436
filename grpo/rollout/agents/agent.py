"""Load a user's agent, and play its rollouts. An agent is one more thing that answers the model's turns."""

import inspect
import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from grpo.config.shared import EpisodeConfig
from grpo.console import Console
from grpo.data.turns import Turns
from grpo.errors import InputError, first_line, user_traceback
from grpo.functions import AGENT_KEYWORDS, copied, load_function
from grpo.images.files import opened
from grpo.rollout.agents.calls import PendingCall, Refusal
from grpo.rollout.agents.conversation import Conversation
from grpo.rollout.agents.session import Session
from grpo.rollout.plays import Play
from grpo.rollout.workers import Call, Outcome
from grpo.types import Example, Request, Rollout, Score

MAX_REASON_CHARACTERS = 300


class Agent:
    """The user's function, and the endpoint that it calls."""

    def __init__(self, settings: EpisodeConfig) -> None:
        try:
            from grpo.rollout.agents import server
        except ModuleNotFoundError as error:
            raise InputError(f'An agent needs {error.name}. Install the extra: pip install -e ".[agent]"') from None
        self.settings = settings
        self.function = load_function(settings.agent, AGENT_KEYWORDS)
        self.name = self.function.name
        if not {"base_url", "api_key"} <= set(self.function.accepted(AGENT_KEYWORDS)):
            raise InputError(f"The agent '{self.name}' must take the keywords base_url and api_key, to call the model.")
        if inspect.isgeneratorfunction(self.function.call) or inspect.isasyncgenfunction(self.function.call):
            raise InputError(f"The agent '{self.name}' is a generator. Wrap it in a function that runs it to its end.")
        self.model_name = server.MODEL_NAME
        self.endpoint = server.Endpoint()
        self.console = Console(sys.stderr, silent=os.environ.get("RANK", "0") != "0")

    def check(self, example: Example) -> None:
        missing = [name for name in self.function.required() if name not in (*AGENT_KEYWORDS, *example.row)]
        if missing:
            raise InputError(
                f"The agent '{self.name}' needs the column '{missing[0]}', which the data lacks. Its columns are "
                f"{', '.join(example.row)}."
            )

    def play(self, turns: Turns, example: Example, request: Request, max_length: int) -> Play[Rollout]:
        """Run the agent on a row, and answer its calls until it returns."""
        conversation = Conversation(turns, example.row, request, max_length, self.settings.max_turns)
        session = Session()
        self.endpoint.sessions[session.key] = session
        try:
            session.start(partial(self.function.call, **self._keywords(example, session)))
            outcome, refusal = yield from self._answer_calls(session, conversation)
        finally:
            del self.endpoint.sessions[session.key]
            session.close()

        transcript = conversation.transcript
        loss = _why_lost(outcome, refusal, transcript.turns)
        counts = {
            "turns": transcript.turns,
            "tool_calls": conversation.tool_calls,
            "tool_failures": conversation.malformed_calls,
            "branches": len(transcript.forks) + bool(transcript.turns),
            "lost": int(loss is not None),
        }
        rollout = replace(
            transcript.rollout(),
            counts=counts,
            prompt=conversation.prompt,
            prompt_arguments=conversation.prompt_arguments,
        )
        if loss:
            reason, details = (text.replace(session.key, "KEY") for text in loss)
            failures = {self.name: reason[:MAX_REASON_CHARACTERS].rstrip(".")}
            return replace(rollout, rewards={self.name: None}, failures=failures, why_lost=details)
        return replace(rollout, rewards={self.name: _as_score(outcome.value)}, environment=outcome.value)

    def _keywords(self, example: Example, session: Session) -> dict[str, Any]:
        own = {"base_url": self.endpoint.base_url, "api_key": session.key, "model": self.model_name}
        keywords = example.row | own
        return {name: opened(copied(keywords[name])) for name in self.function.accepted(keywords)}

    def _answer_calls(self, session: Session, conversation: Conversation) -> Play[tuple[Outcome, Refusal | None]]:
        """Return how the agent has ended, and the refusal of its last call, if that was refused."""
        refusal = None
        refused_calls = 0
        while refused_calls <= conversation.max_calls:
            waited = yield Call(None, self.name, session.events.get)
            if waited.error:
                return Outcome(error=self._timeout(session)), refusal
            if isinstance(waited.value, Outcome):
                return waited.value, refusal
            refusal = yield from self._answer(waited.value, conversation)
            refused_calls += refusal is not None
        return Outcome(), refusal

    def _answer(self, pending: PendingCall, conversation: Conversation) -> Play[Refusal | None]:
        call = pending.call
        if isinstance(call, Refusal):
            return call
        try:
            context = conversation.context_of(call)
        except Refusal as refusal:
            pending.refuse(refusal)
            return refusal
        pending.acceptance.set_result(None)
        if call.not_applied:
            self.console.say(
                f"The agent asks for {', '.join(call.not_applied)}, which is not applied: its calls are sampled as the "
                "run's own settings say, with no constraint.",
                once="not applied",
            )
        completion = yield conversation.request(call, context)
        pending.answer.set_result(conversation.answer(call, context, completion))
        return None

    def _timeout(self, session: Session) -> TimeoutError:
        return TimeoutError(
            f"it neither called the model nor returned for tool_timeout ({self.settings.tool_timeout:g} s). Raise "
            "that, or if the rollouts share a lock or a pool, set tool_workers to the number that can run at once"
            f"\n{session.stack()}"
        )


def _as_score(result: Any) -> Score:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # an array of several numbers is no score
        return float(result) if hasattr(result, "__float__") else None
    return None


def _why_lost(outcome: Outcome, refusal: Refusal | None, turns: int) -> tuple[str, str] | None:
    """Return why a rollout cannot be scored, in a line and in full, or None if it can."""
    error = outcome.error
    if refusal:  # an agent that catches this error would return a score for an answer that the model never gave
        reason = f"its last call was refused: {refusal}"
    elif error:
        reason = f"{type(error).__name__}: {first_line(error)}"
    elif not turns:
        reason = "it never called the model. Give its client the base_url and the api_key that the agent is passed"
    else:
        return None
    return reason, user_traceback(error) if error else reason
