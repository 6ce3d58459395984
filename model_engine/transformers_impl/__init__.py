"""Runs a decoder that has no native family on transformers' own model code, over the paged pool."""
