"""The maths of a step: pure functions and small state machines."""
