"""Resource types, selectors and address maths. No I/O."""
