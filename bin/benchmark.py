#!/usr/bin/env python
"""Run a benchmark. Start it from the checkout's root. docs/benchmarks.md has the methods and the results."""

import argparse
import importlib
import sys
from pathlib import Path

# Each is a module in bin/benchmarks/, with `add_arguments(parser)` and `main(args)`.
BENCHMARKS = {
    "race": "the time to a trained model, beside a tuned TRL",
    "distill": "the time to the race's targets with a teacher, beside GRPO, TRL and supervised steps",
    "step": "the speed of whole steps, beside TRL or an older commit",
    "attention": "the work, time and memory of attention on long sequences",
    "curves": "the reward curve, beside TRL's",
    "memory": "the memory estimate, beside measured peaks",
    "ahead": "what sampling ahead does to a step's time and to learning",
    "counts": "a GPU's kernels and bytes for a token and for a micro-batch, beside an older commit",
    "tail": "the decode steps that `max_staleness` saves the built-in sampler",
    "turns": "the time to sample several turns, beside that of one",
    "agent": "a step with an agent beside the same job with `tools`, and how a step grows with the calls",
    "view": "the cost of storing rollouts, and the speed of `grpo view`",
}


def main() -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # `bin` and `tests` are not installed
    parser = argparse.ArgumentParser(description=__doc__)
    subcommands = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for name, summary in BENCHMARKS.items():
        subparser = subcommands.add_parser(name, help=summary)
        if sys.argv[1:2] == [name]:  # import only the chosen benchmark, since most take seconds to import
            benchmark = importlib.import_module(f"bin.benchmarks.{name}")
            subparser.description = benchmark.__doc__
            subparser.set_defaults(run=benchmark.main)
            benchmark.add_arguments(subparser)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
