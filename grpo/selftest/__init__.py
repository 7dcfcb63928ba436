"""What `grpo selftest` runs on the user's own devices."""
