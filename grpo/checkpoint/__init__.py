"""The run folder, checkpoints and exported models."""
