"""Each protocol is a translation: its body into an `Ask`, and replies into its own words."""
