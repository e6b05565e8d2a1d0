"""Gathering all that a model needs and we lack, so that one error can list it."""

from dataclasses import dataclass

from ggml_py.errors import BAD_VALUES, InvalidModel, Unsupported, blamed

NAMED_PER_PROBLEM = 8


class Problems:
    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, missing: str, place: str) -> None:
        self._places.setdefault(missing, []).append(place)

    def at(self, place: str) -> "_Place":
        """What is unsupported is noted, and loading goes on. Any other fault ends it, naming the place."""
        return _Place(self, place)

    def raise_any(self) -> None:
        if self._places:
            lines = [f"\n  {missing}: {_listed(places)}" for missing, places in self._places.items()]
            raise Unsupported("the model needs what is not supported:" + "".join(lines))


@dataclass(slots=True)
class _Place:
    """A class, since every node enters a few and a generator takes several times as long."""

    problems: Problems
    name: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Unsupported):
            self.problems.add(str(error), self.name)
        elif error and isinstance(error, BAD_VALUES):
            raise blamed(self.name, error) from error
        elif isinstance(error, OSError):
            raise InvalidModel(f"{self.name}: cannot read its data: {error.strerror}") from error
        return isinstance(error, Unsupported)


def _listed(places: list[str]) -> str:
    more = len(places) - NAMED_PER_PROBLEM
    return ", ".join(places[:NAMED_PER_PROBLEM]) + (f" and {more} more" if more > 0 else "")
