"""From messages to a prompt, through a chat template."""
