"""Live paging: attention over a sequence whose older blocks are in the swap."""
