"""The entry point of `python -m iclaudit`, which runs the `iclaudit` command."""

from iclaudit.cli.main import main

if __name__ == "__main__":
    main()
