"""`grpo serve`: exec vLLM's own server, with the flags that the trainer needs."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence

from grpo.config.commands import ServeOptions
from grpo.console import Console
from grpo.errors import InputError
from grpo.model.loading import open_model
from grpo.runtime.hardware import DTYPES, local_device, native_precisions
from grpo.runtime.network import LOOPBACK, LOOPBACK_INTERFACES, is_loopback
from grpo.sampling.vllm import api_key
from grpo.sampling.vllm.engine import ENVIRONMENT_DEFAULTS, SERVER_OPTIONS, check_installation
from grpo.sampling.vllm.server import served_name

# What keeps the ports of vLLM's own processes on loopback, and the flags with which they span several machines.
LOCAL_ENVIRONMENT = LOOPBACK_INTERFACES | {"VLLM_HOST_IP": LOOPBACK}
SEVERAL_MACHINES = re.compile(r"(?:--nnodes|-n|--data.parallel.address|-dpa)(?:=.*)?|(?:.*=)?ray")


def serve_command(options: ServeOptions, vllm_flags: Sequence[str]) -> None:
    given_key, vllm_flags = _without_key(vllm_flags)
    key = api_key.server_key(options.host, options.port, given_key)
    console, device = Console(sys.stderr), local_device()
    check_installation(device, console)
    files = open_model(options.model, options.model_revision, trust_remote_code=options.trust_remote_code)
    if files.adapter:
        raise InputError(f"{options.model} is an adapter. Serve the model that it belongs to.")
    precision = native_precisions(device)[0] if options.precision == "auto" else options.precision
    needed = SERVER_OPTIONS | {
        "dtype": str(DTYPES[precision]).removeprefix("torch."),
        "served_model_name": served_name(files.stored_config, precision),
        "host": options.host,
        "port": options.port,
    }
    fixed = needed.keys() - {"middleware"}  # of which there can be several
    for flag in vllm_flags:
        if flag.startswith("--") and (name := flag[2:].partition("=")[0].partition(".")[0].replace("-", "_")) in fixed:
            instead = "Use --precision." if name == "dtype" else "Leave it out."
            raise InputError(f"`grpo serve` sets vLLM's {flag.partition('=')[0]} itself. {instead}")
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", options.model]
    for name, value in needed.items():
        command.append(f"--{name.replace('_', '-')}")
        command += [] if value is True else [json.dumps(value) if isinstance(value, dict) else str(value)]
    if files.commit:
        command += ["--revision", files.commit]
    if options.trust_remote_code:
        command.append("--trust-remote-code")
    command += ["--disable-uvicorn-access-log", *vllm_flags]  # it would print a line for each completion
    defaults = ENVIRONMENT_DEFAULTS
    if is_loopback(options.host) and not any(map(SEVERAL_MACHINES.fullmatch, vllm_flags)):
        defaults = defaults | LOCAL_ENVIRONMENT
    # Development mode opens /collective_rpc, through which the weights are loaded.
    required = {"VLLM_SERVER_DEV_MODE": "1", api_key.VARIABLE: key}
    os.execve(sys.executable, command, defaults | os.environ | required)


def _without_key(vllm_flags: Sequence[str]) -> tuple[str | None, list[str]]:
    """Take vLLM's flag for the key out of the others, since every user of the machine can read a command line."""
    parser = argparse.ArgumentParser(prog="grpo serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="*", action="extend", default=[])
    parsed, others = parser.parse_known_args(vllm_flags)
    if len(parsed.api_key) > 1:
        raise InputError(f"A server serves one run, and has one key. Set it as {api_key.VARIABLE}.")
    return next(iter(parsed.api_key), None), others
