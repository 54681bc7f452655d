"""The same as `drl eval`."""

import sys

from drl.cli import main

main(["eval", *sys.argv[1:]])
