"""White-box attacks that take the gradients of a model, or of each member of an ensemble, themselves."""
