import sys

from pipe_adapter.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
