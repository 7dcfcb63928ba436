"""Log-probabilities from a stock transformers model, with each shared token run once."""
