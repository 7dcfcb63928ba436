"""`grpo serve`: exec vLLM's own server, with the flags that the trainer needs."""

import argparse
import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any

from grpo.config.commands import ServeOptions
from grpo.console import Console
from grpo.errors import InputError
from grpo.model.loading import open_model
from grpo.runtime.hardware import DTYPES, check_device, local_device, native_precisions
from grpo.runtime.network import LOOPBACK, LOOPBACK_INTERFACES, is_loopback
from grpo.sampling.vllm import api_key
from grpo.sampling.vllm.engine import ENVIRONMENT_DEFAULTS, SERVER_OPTIONS, check_installation, version_options
from grpo.sampling.vllm.server import served_name

# These variables keep the ports of vLLM's own processes on loopback.
LOCAL_ENVIRONMENT = LOOPBACK_INTERFACES | {"VLLM_HOST_IP": LOOPBACK}
# These flags spread vLLM's processes over several machines.
SEVERAL_MACHINES = re.compile(r"(?:--nnodes|-n|--data.parallel.address|-dpa)(?:=.*)?|(?:.*=)?ray")


def serve_command(options: ServeOptions, vllm_flags: Sequence[str]) -> None:
    given_key, vllm_flags = _without_key(vllm_flags)
    key = api_key.server_key(options.host, options.port, given_key)
    console = Console(sys.stderr)
    device = local_device()
    check_device(device)
    check_installation(device, console)
    files = open_model(options.model, options.model_revision, trust_remote_code=options.trust_remote_code)
    if files.adapter:
        raise InputError(f"{options.model} is an adapter. Serve the model that it belongs to.")
    precision = native_precisions(device)[0] if options.precision == "auto" else options.precision
    needed = SERVER_OPTIONS | version_options()
    needed |= {
        "dtype": str(DTYPES[precision]).removeprefix("torch."),
        "served_model_name": served_name(files.stored_config, precision),
        "host": options.host,
        "port": options.port,
    }
    _refuse_flags_for(needed.keys() - {"middleware"}, vllm_flags)  # a server can have several middlewares
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", options.model, *_as_flags(needed)]
    if files.commit:
        command += ["--revision", files.commit]
    if options.trust_remote_code:
        command.append("--trust-remote-code")
    command += ["--disable-uvicorn-access-log", *vllm_flags]  # that log would have a line for each completion
    os.execve(sys.executable, command, _environment(options.host, vllm_flags, key))


def _refuse_flags_for(fixed_options: Collection[str], vllm_flags: Sequence[str]) -> None:
    for argument in vllm_flags:
        flag = argument.partition("=")[0]
        option = flag[2:].partition(".")[0].replace("-", "_")
        if flag.startswith("--") and option in fixed_options:
            instead = "Use --precision." if option == "dtype" else "Leave it out."
            raise InputError(f"`grpo serve` sets vLLM's {flag} itself. {instead}")


def _as_flags(vllm_options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in vllm_options.items():
        prefix = "--no-" if value is False else "--"
        flags.append(prefix + name.replace("_", "-"))
        if isinstance(value, dict):
            flags.append(json.dumps(value))
        elif not isinstance(value, bool):
            flags.append(str(value))
    return flags


def _environment(host: str, vllm_flags: Sequence[str], key: str) -> dict[str, str]:
    defaults = ENVIRONMENT_DEFAULTS
    spans_machines = any(SEVERAL_MACHINES.fullmatch(flag) for flag in vllm_flags)
    if is_loopback(host) and not spans_machines:
        defaults = defaults | LOCAL_ENVIRONMENT
    # Development mode opens /collective_rpc, through which the weights are loaded.
    required = {"VLLM_SERVER_DEV_MODE": "1", api_key.VARIABLE: key}
    return defaults | os.environ | required


def _without_key(vllm_flags: Sequence[str]) -> tuple[str | None, list[str]]:
    """Take vLLM's flag for the key out of the others, since every user of the machine can read a command line."""
    parser = argparse.ArgumentParser(prog="grpo serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="*", action="extend", default=[])
    parsed, others = parser.parse_known_args(vllm_flags)
    if len(parsed.api_key) > 1:
        raise InputError(f"A server serves one run, and has one key. Set it as {api_key.VARIABLE}.")
    key = parsed.api_key[0] if parsed.api_key else None
    return key, others
