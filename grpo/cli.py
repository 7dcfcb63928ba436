"""The `grpo` command. Heavy libraries are imported only once the flags have been read."""

import io
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from grpo.config.arguments import Arguments
from grpo.config.checked import Checked
from grpo.config.commands import EvalOptions, GenerateOptions, ServeOptions
from grpo.console import printable
from grpo.errors import GrpoError, Interrupted, RankLost
from grpo.flags import parse
from grpo.runtime.children import exit_without_waiting_for_ever
from grpo.runtime.process import launchers, prepare_process

OPTIONS: dict[str, type[Checked]] = {"generate": GenerateOptions, "eval": EvalOptions, "serve": ServeOptions}


def main(argv: Sequence[str] | None = None) -> None:
    prepare_process()
    for stream, errors in ((sys.stdin, "strict"), (sys.stdout, "backslashreplace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    code = _exit_code_of(list(sys.argv[1:] if argv is None else argv))
    exit_without_waiting_for_ever(code)
    if code:
        sys.exit(code)


def _exit_code_of(argv: list[str]) -> int:
    try:
        _run(*parse(argv))
    except GrpoError as error:
        is_first_here = os.environ.get("LOCAL_RANK", "0") == "0"
        reports_at_once = error.is_first_survivor if isinstance(error, RankLost) else is_first_here
        if not reports_at_once and launchers():
            time.sleep(5)  # another rank prints the same error and exits, and the launcher then kills this rank
        print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
        return error.exit_code
    except Interrupted as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _run(command: str, flags: dict[str, Any]) -> None:
    """Check the flags, and only then import the command's module, which takes seconds."""
    extras = {key: flags.pop(key) for key in ("ranks", "device_memory", "sample", "vllm_flags") if key in flags}
    if command in OPTIONS:
        flags = {"options": OPTIONS[command](**flags)}
    elif command in ("train", "check"):
        flags = {"arguments": training_arguments(flags)}
    module = import_module(f"grpo.commands.{'evaluate' if command == 'eval' else command}")
    getattr(module, f"{command}_command")(**flags, **extras)


def training_arguments(flags: dict[str, Any]) -> Arguments:
    from grpo.data.default_recipe import with_default_recipe

    recipe = flags.pop("config", None)
    ds = flags.pop("ds", None)
    resume = flags.pop("resume", None)
    return with_default_recipe(Arguments.read(flags, recipe, ds=ds, resume=resume))
