"""Run a batch as one packed row, in which each shared token appears once. Start at mixers.py."""
