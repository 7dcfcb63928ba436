"""What the tests share: launchers, tiny models, stand-in servers and faults."""
