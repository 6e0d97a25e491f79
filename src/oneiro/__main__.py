"""`python -m oneiro` is the `oneiro` command."""

import sys

from oneiro.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
