"""What a process needs to live in a cluster: client, caches, lease, probes and logs."""
