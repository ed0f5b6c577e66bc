"""What an attacker may change, what counts as their success, and what they have access to."""
