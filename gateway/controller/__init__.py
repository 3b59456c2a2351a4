"""Pure decisions, and one loop that applies them."""
