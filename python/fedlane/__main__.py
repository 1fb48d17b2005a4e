"""`python -m fedlane`."""

import sys

from fedlane._src import cli

__all__: list[str] = []

if __name__ == "__main__":
    sys.exit(cli.main())
