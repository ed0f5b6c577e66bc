"""What each command of `art-vit` does. `art_vit.cli` only parses their arguments."""
