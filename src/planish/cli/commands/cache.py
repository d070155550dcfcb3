"""`planish cache`: what the cache holds."""

from typing import Annotated

from typer import Argument

from planish.cache import folder
from planish.cli.terminal import say
from planish.cli.wording import counted, size_text
from planish.errors import PlanishError


def cache(action: Annotated[str, Argument(metavar="[show|clear]", help="What to do with it.")] = "show") -> None:
    """Show or clear the cache of engines, kernels and timings."""
    if action not in ("show", "clear"):
        raise PlanishError(f"the cache can be shown or cleared, but there is no action {action!r}.")
    if not (place := folder.location()):
        say("The cache is off.")
        return
    held = {shelf: [entry.size for entry in folder.entries(place, shelf)] for shelf in folder.SHELVES}
    total = sum(map(sum, held.values()))
    if action == "clear":
        try:
            folder.clear(place)
        except OSError as error:
            raise PlanishError(f"cannot clear {str(place)!r}: {error.strerror}.") from None
        say(f"Cleared {place} ({size_text(total)})")
        return
    say(f"{place} holds {size_text(total)} of at most {size_text(folder.bound())}")
    for shelf, sizes in held.items():
        say(f"  {counted(len(sizes), shelf.removesuffix('s'))}, {size_text(sum(sizes))}")
    if place.exists():
        folder.trusted_folder()  # which warns if builds go without it
