"""The command `planish`."""

from collections.abc import Sequence

from planish.cli.commands import app
from planish.cli.terminal import reporting


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. It always ends in SystemExit."""
    with reporting():
        app(arguments, prog_name="planish")
