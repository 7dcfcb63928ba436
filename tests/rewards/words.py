class Words:
    """A tokenizer whose tokens are words."""

    def encode(self, text, add_special_tokens):
        return [hash(word) for word in text.split()]
