"""Files to rows to prompts."""
