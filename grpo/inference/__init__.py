"""Use a model without training it."""
