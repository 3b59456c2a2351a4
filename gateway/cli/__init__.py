"""egressctl."""
