"""This process among the ranks: its device, its launchers, and how ranks talk and stop together."""
