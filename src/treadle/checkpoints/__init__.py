"""Model files in, one config and named weights out."""
