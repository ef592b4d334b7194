"""From what a caller demands of a reply to the tokens that may come next."""
