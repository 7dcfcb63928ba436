"""Real clients call the real server, and a script stands in for the model."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import psutil
import pytest
import torch

from grpo.config.shared import EpisodeConfig
from grpo.errors import InputError
from grpo.rollout.agents import server
from grpo.rollout.plays import in_lockstep
from grpo.types import Completion, Example, SamplingParams
from grpo.types import Request as SamplerRequest
from tests.episodes.test_turns import QUESTION, SCRIPTS, TAGGED, branches, play, said, stage  # noqa: F401
from tests.support.launch import wait_until
from tests.support.toy_agents import post, user
from tests.support.toy_episodes import add
from tests.test_docs import python_examples

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
THINKS = "<think>\nhm\n</think>\n\n"


def client_of(base_url, api_key):
    """With strict validation, the client checks each response against OpenAI's own types."""
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def serve(stage):  # noqa: F811
    """Plays one rollout of `agent(client)`, and returns it with its branches as text. The agent must not raise."""

    def run(agent, script, name="qwen2_5", **settings):
        multi_turn = stage(name, agent=lambda base_url, api_key: agent(client_of(base_url, api_key)), **settings)
        [rollout] = play(multi_turn, script)
        assert not rollout.why_lost, rollout.why_lost
        return rollout, branches(multi_turn, rollout)

    return run


def chat_loop(client, tools=TOOLS, *, stream=False):
    messages = list(QUESTION)
    while True:
        if stream:
            with client.chat.completions.stream(model="m", messages=messages, tools=tools) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = add(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def responses_loop(client, tools, *, stream=False, by_id=False):
    items, options = list(QUESTION), {"model": "m", "tools": [{"type": "function"} | tools[0]["function"]]}
    options["tools"][0]["strict"] = False
    while True:
        if stream:
            with client.responses.stream(input=items, **options) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(input=items, **options)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items = [] if by_id else items + response.output
        options |= {"previous_response_id": response.id} if by_id else {}
        for call in calls:
            result = add(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": str(result)})


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize(
    ("loop", "options"),
    [
        (chat_loop, {}),
        (chat_loop, {"stream": True}),
        (responses_loop, {}),
        (responses_loop, {"stream": True}),
        (responses_loop, {"by_id": True}),
    ],
)
def test_a_loop_trains_on_the_tokens_of_the_same_episode_with_tools(stage, serve, name, loop, options):  # noqa: F811
    with_tools = stage(name, tools=[add])
    [expected] = play(with_tools, SCRIPTS[name])
    schemas = with_tools.environments.all_schemas
    schemas[0]["function"].pop("return")
    [expected] = play(with_tools, SCRIPTS[name])
    rollout, _ = serve(lambda client: loop(client, schemas, **options), SCRIPTS[name], name)
    assert (rollout.prompt_ids, rollout.completion_ids) == (expected.prompt_ids, expected.completion_ids)
    assert rollout.loss_mask == expected.loss_mask and not rollout.forks and rollout.environment == "7"
    assert rollout.counts == expected.counts | {"branches": 1, "lost": 0}


def ask(client, messages, **options):
    return client.chat.completions.create(model="m", messages=messages, **options)


def test_a_rewritten_history_begins_a_branch_and_a_return_to_the_old_one_keeps_its_tokens(serve):
    def agent(client):
        first = ask(client, [user("q")]).choices[0].message
        ask(client, [user("sub")])
        return ask(client, [user("q"), first, user("more")]).usage

    rollout, texts = serve(agent, said("a", "b", "c"), "qwen3", max_turns=3)
    assert [text.count("[") for text in texts] == [1, 1, 1] and rollout.counts["branches"] == 3
    assert texts[2] == (
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"
        "<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n[c<|im_end|>]"
    )
    assert [message["content"] for message in rollout.messages] == ["a", "sub", "b", "more", "c"]
    assert [fork.message for fork in rollout.forks] == [1, 3] and rollout.prompt == [user("q")]
    usage = serve(agent, said("a", "b", "c"))[0].environment
    assert (usage.completion_tokens, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens) == (2, 24)


@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_reasoning_is_set_apart_and_an_agent_that_drops_it_begins_a_branch(serve, keeps_reasoning):
    def agent(client):
        first = ask(client, QUESTION, tools=TOOLS).choices[0].message.model_dump()
        reasoning = first["reasoning_content"] if keeps_reasoning else first.pop("reasoning_content")
        result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "3"}
        ask(client, [*QUESTION, first, result], tools=TOOLS)
        plain = ask(client, QUESTION).choices[0].message
        return reasoning, plain.reasoning_content, plain.content

    rollout, texts = serve(agent, said(THINKS + TAGGED % (1, 2), f"{THINKS}3"), "qwen3")
    assert rollout.environment == ("hm", "hm", "3") and len(texts) == (2 if keeps_reasoning else 3)
    assert keeps_reasoning or texts[1].count("hm") == 1


def test_a_stop_string_is_cut_from_the_answer_and_trained_with_it(stage):  # noqa: F811
    def agent(base_url, api_key):
        first = post(base_url, api_key, [user("q")], stop="Seen:")
        return first["content"], post(base_url, api_key, [user("q"), first, user("r")], max_tokens=4)["content"]

    def sample(requests):
        [request] = requests
        token_ids = tuple(multi_turn.prompts.tokenizer.encode("Act. Seen: lies"))[: request.max_tokens]
        params = SamplingParams(()).for_request(request)
        end = next((end for end in range(1, len(token_ids)) if params.stops(token_ids[:end])), None)
        return [Completion(token_ids[:end], (0.0,) * len(token_ids[:end]), "stop" if end else "length", 0)]

    multi_turn = stage(agent=agent)
    episode = multi_turn.play(None, Example("", {"prompt": QUESTION}), SamplerRequest((), 99, (0,)))
    [rollout] = in_lockstep([episode], multi_turn.environments.workers, sample)
    first, second = branches(multi_turn, rollout)
    assert rollout.environment == ("Act. ", "Act.") and rollout.finish_reason == "stop", "the agent chose that limit"
    assert first.endswith("[Act. Seen:]") and "Seen" not in second


def test_a_malformed_call_comes_back_as_text_and_one_call_can_be_asked_for(serve):
    def agent(client):
        malformed = ask(client, QUESTION, tools=TOOLS).choices[0]
        single = ask(client, QUESTION, tools=TOOLS, parallel_tool_calls=False).choices[0]
        return malformed.finish_reason, malformed.message.content, single.finish_reason, len(single.message.tool_calls)

    rollout, _ = serve(agent, said("<tool_call>{</tool_call>", TAGGED % (1, 2) * 2))
    assert rollout.environment == ("stop", "<tool_call>{</tool_call>", "tool_calls", 1)
    assert (rollout.counts["tool_calls"], rollout.counts["tool_failures"]) == (2, 1)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSED = {
    "n=2": {"n": 2}, "logprobs": {"logprobs": True}, "presence_penalty": {"presence_penalty": 1},
    "response_format": {"response_format": {"type": "json_object"}}, "reasoning_effort": {"reasoning_effort": "low"},
    "tool_choice": {"tools": TOOLS, "tool_choice": "required"}, "max_tokens": {"max_tokens": 0}, "stop": {"stop": ""},
    "image_url": {"messages": IMAGE}, "no messages": {"messages": []}, "'role'": {"messages": [{}]},
    "context length is 6000": {"messages": [user("a" * 6000)]}, "far more": {"messages": [user("a" * 2**21)]},
    "best_of": {"extra_body": {"best_of": 2}}, "'custom'": {"tools": [{"type": "custom"}]},
}  # fmt: skip


def test_what_cannot_be_honoured_is_refused_by_name_and_the_agent_may_go_on(serve, capsys):
    def agent(client):
        for name, options in REFUSED.items():
            with pytest.raises(openai.BadRequestError, match=name) as refused:
                client.chat.completions.create(**{"model": "m", "messages": QUESTION} | options)
            assert refused.value.type == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match="embeddings"):
            client.embeddings.create(model="m", input="a")
        for _ in range(2):
            ask(client, QUESTION, temperature=0, n=1, frequency_penalty=0.0, user="me", seed=None)
        return [model.id for model in client.models.list()]

    assert serve(agent, said("a"))[0].environment == ["policy"]
    assert capsys.readouterr().err.count("asks for temperature, which is not applied") == 1


def test_no_request_breaks_the_server(stage, monkeypatch):  # noqa: F811
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 10**5)
    rng = random.Random(0)

    def junk(depth=0):
        keys = ["role", "content", "type", "text", "function", "name", "tool_calls", "arguments", "call_id", "output"]
        leaves = [None, 1, True, "", "user", "assistant", "tool", "text", "function", "function_call", "\ud800"]
        if depth > 2 or rng.random() < 0.4:
            return rng.choice(leaves)
        return {key: junk(depth + 1) for key in rng.sample(keys, 4)} if rng.random() < 0.6 else [junk(depth + 1)]

    def bodies():
        yield from (b"", b"[]", b"\xff", b"[" * 50_000, b" " * (10**5 + 1))
        for _ in range(150):
            message = {"role": rng.choice(["user", "assistant", "tool"]), "content": "a"}
            message[rng.choice(["content", "tool_calls", "reasoning", "type"])] = junk()
            other = {rng.choice(["tools", "stop", "chat_template_kwargs", "user", "user"]): junk()}
            yield json.dumps({rng.choice(["messages", "input"]): [user("\ud800"), message]} | other).encode()

    def agent(base_url, api_key):
        statuses = set()
        for body in bodies():
            path = "responses" if b'"input"' in body else "chat/completions"
            try:
                with urlopen(Request(f"{base_url}/{path}", body, {"Authorization": f"Bearer {api_key}"})) as response:
                    statuses.add(response.status)
                    assert "usage" in json.load(response)
            except HTTPError as error:
                statuses.add(error.code)
                assert json.load(error)["error"]["message"]
        post(base_url, api_key, QUESTION)
        return statuses

    [rollout] = play(stage(agent=agent), said("a"))
    assert rollout.environment == {200, 400, 413}, rollout.why_lost


def test_a_key_opens_only_its_own_rollout_on_loopback_and_only_while_that_runs(stage):  # noqa: F811
    seen = {}

    def agent(base_url, api_key, n):
        seen[n] = base_url, api_key
        first = client_of(base_url, api_key).responses.create(model="m", input=f"secret {n}") if n else None
        if not n:
            post(base_url, api_key, QUESTION)
            with pytest.raises(openai.BadRequestError, match="no response with the id"):
                client_of(base_url, api_key).responses.create(model="m", input="a", previous_response_id="resp_1")
        return post(base_url, api_key, QUESTION)["content"], first and first.id

    multi_turn = stage(agent=agent)
    rollouts = play(multi_turn, said("zero"), said("one"), rows=[{"n": 0}, {"n": 1}])
    assert [rollout.environment for rollout in rollouts] == [("zero", None), ("one", "resp_1")]
    port = int(seen[0][0].rpartition(":")[2].partition("/")[0])
    listening = [own.laddr.ip for own in psutil.Process().net_connections() if own.laddr.port == port]
    assert seen[0][1] != seen[1][1] and set(listening) == {"127.0.0.1"}
    for key in (seen[0][1], "another"):
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(seen[0][0], key), QUESTION)


def test_each_way_to_fail_loses_only_its_own_rollout(stage):  # noqa: F811
    release, programs = threading.Event(), []

    def agent(base_url, api_key, kind):
        if kind != "silent":
            post(base_url, api_key, QUESTION)
        if kind == "raises":
            sys.exit(f"bad {api_key}")
        if kind == "hangs":
            release.wait()
        if kind == "program":
            programs.append(program := subprocess.Popen(["sleep", "60"]))
            program.wait()
        if kind == "program with the key":
            programs.append(subprocess.Popen(["sleep", "60"], env=os.environ | {"OPENAI_API_KEY": api_key}))
            release.wait()
        try:
            for _ in range({"overruns": 1, "loops": 9}.get(kind, 0)):
                post(base_url, api_key, [user("a" * 7000)] if kind == "overruns" else QUESTION)
        except HTTPError:
            return 0.0
        return torch.tensor(1.0)

    reasons = {
        "raises": "SystemExit: bad KEY", "hangs": "tool_timeout", "program": "tool_timeout", "silent": "never called",
        "overruns": "maximum context length", "loops": "may make 3 calls", "program with the key": "tool_timeout",
    }  # fmt: skip
    rows = [{"kind": kind} for kind in ("works", *reasons)]
    works, *lost = play(stage(agent=agent, tool_timeout=0.5, max_turns=3), *[said("a")] * len(rows), rows=rows)
    release.set()
    assert works.rewards == {"agent": 1.0} and not works.why_lost
    for rollout, reason in zip(lost, reasons.values(), strict=True):
        assert reason in rollout.failures["agent"] and rollout.rewards == {"agent": None} and rollout.counts["lost"]
    assert "in agent" in lost[0].why_lost and "grpo-" not in lost[0].why_lost and "release.wait()" in lost[1].why_lost
    wait_until(lambda: all(program.poll() is not None for program in programs), timeout=5)


def test_coroutines_share_a_loop_and_may_call_at_once_or_from_threads(stage):  # noqa: F811
    async def agent(base_url, api_key):
        calls = (asyncio.to_thread(post, base_url, api_key, [user(text)]) for text in "ab")
        return sorted(answer["content"] for answer in await asyncio.gather(*calls))

    rollouts = play(stage(agent=agent), *[said("x", "y")] * 40)
    assert all(rollout.environment == ["x", "y"] and len(rollout.forks) == 1 for rollout in rollouts)


def test_a_coroutine_that_blocks_the_loop_is_told_so(stage, monkeypatch):  # noqa: F811
    async def agent(base_url, api_key):
        ask(client_of(base_url, api_key), QUESTION)

    monkeypatch.setattr(server, "BLOCKED_SECONDS", 0.1)
    assert all("Use AsyncOpenAI" in rollout.why_lost for rollout in play(stage(agent=agent), said("a"), said("a")))


def test_a_slow_answer_outlasts_the_clients_timeout_and_passes_no_proxy(stage, monkeypatch):  # noqa: F811
    def agent(base_url, api_key):
        client = client_of(base_url, api_key).with_options(timeout=0.5)
        return ask(client, QUESTION).choices[0].message.content, next(iter(ask(client, QUESTION, stream=True))).id

    def sample(_):
        time.sleep(0.8)
        return [Completion((5,), (0.0,), "stop", 0)]

    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "elsewhere")
        monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 0.05)
        multi_turn = stage(agent=agent)
        episode = multi_turn.play(None, Example("", {"prompt": QUESTION}), SamplerRequest((), 9, (0,)))
        [rollout] = in_lockstep([episode], multi_turn.environments.workers, sample)
    assert rollout.environment == ("&", "chatcmpl-2"), rollout.why_lost


def test_a_failure_of_the_sampler_ends_the_running_agents(stage):  # noqa: F811
    ended = []

    def agent(base_url, api_key):
        try:
            post(base_url, api_key, QUESTION)
        finally:
            ended.append(1)

    multi_turn = stage(agent=agent)
    plays = [multi_turn.play(None, Example("", {"prompt": QUESTION}), SamplerRequest((), 9, (0,))) for _ in range(5)]
    with pytest.raises(ZeroDivisionError):
        in_lockstep(plays, multi_turn.environments.workers, lambda requests: 1 / (len(requests) - 3), at_once=3)
    wait_until(lambda: len(ended) == 3, timeout=5)
    assert not multi_turn.environments.agent.endpoint.sessions


@pytest.mark.slow
@pytest.mark.parametrize("example", [1, 2])
def test_the_manuals_agents_sdk_and_langchain_agents_run(stage, example):  # noqa: F811
    hand_off = ['<tool_call>{"name": "transfer_to_maths", "arguments": {}}</tool_call>'] * (example == 1)
    exec(python_examples("agents.md")[example], names := {})
    multi_turn = stage(agent=names["run"])
    [rollout] = play(multi_turn, said(*hand_off, TAGGED % (3, 4), "It is 7."), rows=[{"answer": "7"}], max_tokens=99)
    assert rollout.rewards == {"run": 1.0} and rollout.counts["branches"] == 1 + len(hand_off), rollout.why_lost
    assert "<tool_response>\n7\n</tool_response>" in branches(multi_turn, rollout)[-1]


def test_an_agent_that_cannot_work_is_refused_at_once(stage):  # noqa: F811
    with pytest.raises(InputError, match="must take the keywords base_url and api_key"):
        stage(agent=lambda prompt: None)
    with pytest.raises(InputError, match="needs the column 'answer'"):
        play(stage(agent=lambda base_url, api_key, answer: None), said("a"))
    for key, value in {"tools": [add], "max_tool_calling_iterations": 0, "tool_workers": 0}.items():
        with pytest.raises(InputError, match=key):
            EpisodeConfig(agent=add, **{key: value})
