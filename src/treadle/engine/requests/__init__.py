"""What callers ask for: `builder.py` turns a prompt and its options into requests."""
