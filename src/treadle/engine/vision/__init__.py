"""Images in prompts, and the vision tower that encodes them."""
