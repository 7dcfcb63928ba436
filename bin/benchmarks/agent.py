"""Time whole steps of an agent in a plain `openai` loop.

`tools` sets it beside the same job written with `tools`. Both have the same random numbers, and so the same rollouts.
`calls` shows how a step's time and memory grow with the number of calls.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from grpo.files import read_log

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_ROUNDS = 3
SHOWN = ("seconds", "seconds/sampling", "turns", "completion_tokens")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS: list[Any] = [{"type": "function", "function": {"name": "step"}}]


def step(number: int) -> int:
    """Return the next number.

    Args:
        number: This one.
    """
    return number * 7 % 1000


def tool_loop(base_url: str, api_key: str, prompt: list[Any]) -> None:
    from openai import OpenAI

    client = OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(TOOL_ROUNDS + 1):
        message: Any = client.chat.completions.create(model="", messages=prompt, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return
        prompt.append(message)
        for call in message.tool_calls:
            result = step(**json.loads(call.function.arguments))
            prompt.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def chat_loop(base_url: str, api_key: str, prompt: list[Any], calls: int) -> None:
    from openai import OpenAI

    client = OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(calls):
        message = client.chat.completions.create(model="", messages=prompt, max_tokens=8).choices[0].message
        prompt += [message, {"role": "user", "content": "Go on."}]


def scatter(completion_ids: list[list[int]]) -> list[float]:
    return [float(index % 2) for index in range(len(completion_ids))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=["tools", "calls"])
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--calls", type=int, nargs="+", default=[10, 20, 40])


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "tools":
            beside_tools(Path(scratch), args.pairs)
        else:
            by_calls(Path(scratch), args.calls)


def beside_tools(scratch: Path, pairs: int) -> None:
    rows = [row_for(number) for number in random.Random(0).sample(range(1000), 200)]
    warm_start = {"warm_start_steps": 20, "warm_start_learning_rate": 2e-4, "warm_start_rows_per_step": 4}
    train(scratch / "warm", rows, chat_template=TEMPLATE, max_steps=0, **warm_start)
    sides: dict[str, dict[str, Any]] = {
        "tools": {"tools": [f"{__file__}:step"], "max_turns": TOOL_ROUNDS + 1},
        "agent": {"agent": f"{__file__}:tool_loop"},
    }
    ratios = []
    for pair in range(pairs):
        seconds = {}
        for name in sorted(sides, reverse=pair % 2 == 0):
            line, _ = train(scratch / f"{name}-{pair}", rows, model=str(scratch / "warm"), **sides[name])
            seconds[name] = line["seconds"]
            print(name, {key: round(line[key], 2) for key in SHOWN}, flush=True)
        ratios.append(seconds["agent"] / seconds["tools"])
    print(f"Ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def by_calls(scratch: Path, counts: list[int]) -> None:
    print("| Calls | Seconds: step / sampling | Peak GB |\n|---|---|---|")
    for calls in counts:
        rows = [{"prompt": f"Tell a long story about the number {number}.", "calls": calls} for number in range(4)]
        line, peak = train(scratch / str(calls), rows, agent=f"{__file__}:chat_loop", prompts_per_step=1)
        print(f"| {calls} | {line['seconds']:.1f} / {line['seconds/sampling']:.1f} | {peak:.1f} |", flush=True)


def row_for(number: int) -> dict[str, Any]:
    prompt = f"Take {TOOL_ROUNDS} steps from {number}."
    turns: list[dict[str, Any]] = []
    for count in range(TOOL_ROUNDS):
        call = {"type": "function", "function": {"name": "step", "arguments": {"number": number}}}
        number = step(number)
        turns.append({"role": "assistant", "content": f"Step {count + 1}:", "tool_calls": [call]})
        turns.append({"role": "tool", "content": str(number)})
    turns.append({"role": "assistant", "content": f"It is {number}."})
    return {"prompt": [{"role": "user", "content": prompt}], "demonstration": turns}


def train(folder: Path, rows: list[dict[str, Any]], **settings: Any) -> tuple[dict[str, Any], float]:
    """Run two steps in a new process. Return the second one's metrics, and the peak memory in GB."""
    data = folder.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"model": MODEL, "data": str(data), "output_dir": str(folder), "rewards": [f"{__file__}:scatter"]}
    recipe = folder.with_suffix(".yaml")
    recipe.write_text(json.dumps(common | {"max_steps": 2, "learning_rate": 0} | settings))
    process = subprocess.Popen([sys.executable, "-m", "grpo", "train", "--config", recipe], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run '{folder.name}' failed.")
    lines = [{}, *read_log(folder / "metrics.jsonl")]
    return lines[-1], usage.ru_maxrss * 1024 / 1e9
