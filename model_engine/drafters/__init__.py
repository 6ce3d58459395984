"""Trained drafters: small models that read the served model's hidden states and guess ahead."""
