"""Attacks that craft their examples on another model."""
