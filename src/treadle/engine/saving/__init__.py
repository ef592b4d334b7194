"""What outlasts the process: saved sessions and the disk cache, which share one file layout."""
