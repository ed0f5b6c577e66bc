"""ART's and torchattacks' own attacks: what each needs, and settings that fit a radius."""
