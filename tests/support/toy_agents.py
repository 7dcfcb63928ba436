"""Agents for the random model in toy_episodes.py. Tests name these as `file.py:name`."""

import json
import time
from pathlib import Path
from urllib.request import Request, urlopen

import grpo
from grpo.rollout.agents.conversation import Conversation

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def post(base_url, api_key, messages, **options):
    """A client that starts faster than OpenAI's."""
    body = json.dumps({"messages": messages} | options).encode()
    with urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})) as response:
        return json.load(response)["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def with_replies(messages, answer):
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "5"} for call in answer.get("tool_calls", [])]
    return [*messages, answer, *(results or [user("no")])]


def branching(base_url, api_key, prompt, n):
    """Goes on once, asks a sub-agent, retries, comes back to its own history, and ends on a summary."""

    def ask(messages, **options):
        time.sleep(0.002 * (len(str(messages)) % 5))  # so that calls arrive in another order than the rollouts'
        return post(base_url, api_key, messages, tools=TOOLS, **options)

    messages = with_replies(prompt, ask(prompt))
    second = ask(messages)
    if n % 3:
        ask([{"role": "system", "content": "help"}, user(f"part {n}")], max_tokens=3)
        second = ask(messages) if n % 2 else second
    third = ask(with_replies(messages, second), stop=list("aeiou"))
    last = ask([user(f"so far: {third['content']}")]) if len(str(third)) % 2 else third
    return len(str(last)) % 7 / 7


def two_calls(base_url, api_key, prompt):
    messages = [{"role": "system", "content": "act"}, user(f"please {prompt[0]['content']}")]
    post(base_url, api_key, with_replies(messages, post(base_url, api_key, messages, tools=TOOLS)), tools=TOOLS)


def unreliable(base_url, api_key, prompt, n):
    answer = post(base_url, api_key, prompt)
    if n == 0 or len(answer["content"]) % 3 == 0:
        raise OSError(f"the sandbox is gone, with {api_key}")
    return {"text": answer["content"], "unpicklable": lambda: None}


def text_length(agent_results):
    return [len(result["text"]) for result in agent_results]


def broken_from_step_2(base_url, api_key, prompt):
    if RecordCalls.steps:
        raise OSError("the sandbox is gone")
    return len(post(base_url, api_key, prompt)["content"])


class RecordCalls(grpo.Callback):
    """Writes each rollout's reward. `record_calls` writes its calls, on every rank."""

    steps = 0

    def on_start(self, info):
        self.folder = Path(info.config.output_dir)

    def on_step_end(self, result):
        RecordCalls.steps += 1
        by_group = [group.rollouts for group in result.groups]
        groups = [[{"reward": own.reward, "forks": len(own.forks)} for own in rollouts] for rollouts in by_group]
        (self.folder / "groups.json").write_text(json.dumps(groups))


def record_calls(folder):
    """Write what the sampler was asked and has answered, for each call alone."""
    answer = Conversation.answer

    def recording(self, call, context, completion):
        draw, index = self.first.rng_key[-2:]
        with open(Path(folder) / f"calls-{draw}-{index}.jsonl", "a") as file:
            print(json.dumps([context.token_ids, completion.token_ids]), file=file)
        return answer(self, call, context, completion)

    Conversation.answer = recording
