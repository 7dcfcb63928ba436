"""The sample corpus, installed as `grpo_data`."""
