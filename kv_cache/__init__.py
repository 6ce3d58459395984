"""The paged KV cache's bookkeeping: cache groups, pools, block tables and swap."""
