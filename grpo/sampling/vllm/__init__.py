"""Sampling with vLLM: `sampler.py` on an engine from `colocated.py` or `server.py`, with `worker.py` inside it."""
