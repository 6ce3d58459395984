"""Moving KV blocks between workers: the protocol's states, and NIXL under them."""
