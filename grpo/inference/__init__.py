"""Commands that use a model without training it."""
