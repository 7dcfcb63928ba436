#!/usr/bin/env python
"""The same as `grpo generate`, as a script that a launcher can start."""

import sys

from grpo.cli import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
