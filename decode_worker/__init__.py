"""The decode role: admission and the mixed-step scheduler."""
