"""Studies: users' models and data in, per-image results out."""
