"""Token ids to completions."""
