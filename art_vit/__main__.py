"""`python -m art_vit` is the `art-vit` command."""

from art_vit.cli import main

if __name__ == "__main__":
    main()
