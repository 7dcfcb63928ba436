"""Image files, and how they are decoded."""
