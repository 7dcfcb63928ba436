"""`GRPOConfig` and `GRPOTrainer`, for scripts that were written for TRL."""
