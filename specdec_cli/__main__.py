"""The `specdec` program. It imports nothing slow until Ctrl-C can no longer give a traceback."""

import signal
import sys
from types import FrameType

INTERRUPTED = 130


def main() -> None:
    interrupts: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores it.
        signal.signal(signal.SIGINT, interrupt)
    try:
        try:
            from specdec_cli.cli import app

            app.main()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Only Python's own exit is left.
    except BaseException as error:
        # An import that is interrupted can raise an error of any kind.
        if isinstance(error, KeyboardInterrupt) or (interrupts and not isinstance(error, SystemExit)):
            sys.exit(INTERRUPTED)
        raise


if __name__ == "__main__":
    main()
