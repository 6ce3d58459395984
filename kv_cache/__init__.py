"""Who holds which KV block, and which prefixes the blocks spell."""
