"""The parts of a multimodal model that text never reaches, and how images pass through them."""
