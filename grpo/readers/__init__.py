"""Files, as people save them, to rows."""
