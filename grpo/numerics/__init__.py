"""Keep a run going when its numbers stop being finite."""
