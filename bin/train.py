#!/usr/bin/env python
"""The same as `grpo train`, as a script that a launcher can start."""

import sys

from grpo.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
