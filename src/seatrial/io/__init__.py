"""Files in, objects out."""
