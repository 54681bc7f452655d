"""`python -m drl`."""

from drl.cli import main

main()
