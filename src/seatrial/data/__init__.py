"""Methods that measure data: point sets and tables."""
