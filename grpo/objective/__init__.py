"""The maths of a step, as pure functions."""
