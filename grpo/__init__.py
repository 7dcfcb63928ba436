"""A GRPO trainer for causal language models."""
