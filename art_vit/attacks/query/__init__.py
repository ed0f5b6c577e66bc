"""Attacks that see only the answers to the images that they send."""
