"""The models on this machine: listing them, pulling them from the hub, and removing them."""
