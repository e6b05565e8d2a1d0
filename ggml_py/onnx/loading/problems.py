"""Gathering all that a model needs and we lack, so that one error can list it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ggml_py.errors import BAD_VALUES, InvalidModel, Unsupported, blamed

NAMED_PER_PROBLEM = 8


class Problems:
    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, missing: str, place: str) -> None:
        self._places.setdefault(missing, []).append(place)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """What is unsupported is noted, and loading goes on. Any other fault ends it, naming the place."""
        try:
            yield
        except Unsupported as error:
            self.add(str(error), place)
        except (OSError, *BAD_VALUES) as error:
            raise blamed(place, error, InvalidModel) from error

    def raise_any(self) -> None:
        if self._places:
            lines = [f"\n  {missing}: {_listed(places)}" for missing, places in self._places.items()]
            raise Unsupported("the model needs what is not supported:" + "".join(lines))


def _listed(places: list[str]) -> str:
    more = len(places) - NAMED_PER_PROBLEM
    return ", ".join(places[:NAMED_PER_PROBLEM]) + (f" and {more} more" if more > 0 else "")
