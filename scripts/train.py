"""The same as `drl train`."""

import sys

from drl.cli import main

main(["train", *sys.argv[1:]])
