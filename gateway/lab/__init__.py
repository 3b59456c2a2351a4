"""A real cluster in network namespaces, with a partner that tells what it saw."""
