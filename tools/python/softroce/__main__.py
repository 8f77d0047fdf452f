"""The `softroce` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's handler would wait for the command to end, and `softroce run` would pass on what Python ignores.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _native.main(["softroce", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
