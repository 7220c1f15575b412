"""Files in, rows out, one at a time. Each row knows where it came from."""
