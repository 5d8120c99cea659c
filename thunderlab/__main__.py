"""`python -m thunderlab`."""

from thunderlab.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
