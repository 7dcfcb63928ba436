#!/usr/bin/env python
"""The same as `grpo selftest`, as a script that a launcher can start."""

import sys

from grpo.cli import main

if __name__ == "__main__":
    main(["selftest", *sys.argv[1:]])
