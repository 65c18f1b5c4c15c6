"""Methods for parties that cannot pool their data."""
