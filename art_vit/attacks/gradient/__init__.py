"""White-box attacks of our own, which take gradients of every member of an ensemble."""
