"""Recipes, flags and DeepSpeed configs, and how they combine."""
