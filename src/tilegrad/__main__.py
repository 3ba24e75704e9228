"""`python -m tilegrad` is the `tilegrad` command."""

from tilegrad._cli import main

main()
