"""Who owns each address, and what keeps connections alive when that changes."""
