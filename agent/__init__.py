"""Everything that runs on one node."""
