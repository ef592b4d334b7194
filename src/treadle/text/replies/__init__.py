"""From tokens, as they arrive, to a reply's text, reasoning and tool calls."""
