"""Shipped recipes and DeepSpeed configs, installed as `grpo_configs`."""
