"""``python -m aedfast``."""

from aedfast.cli import main

if __name__ == "__main__":
    main()
