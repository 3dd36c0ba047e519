"""Maps names to the implementations of an interface."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from salt_common.errors import InputError

T = TypeVar("T")


class Registry(Mapping[str, type[T]]):
    """The classes that implement one interface, in order of registration.

    Args:
        kind: What the classes are, for error messages. For example, "codec".
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        """Return a class decorator that registers its class as `name`. It raises InputError if the name is taken."""

        def add_class(implementation: type[T]) -> type[T]:
            if name in self._classes:
                raise InputError(f"The {self._kind} name {name!r} is already registered. Choose another name.")
            self._classes[name] = implementation
            return implementation

        return add_class

    def unregister(self, name: str) -> None:
        """Remove the class that is registered as `name`."""
        del self._classes[name]

    def get_class(self, name: str) -> type[T]:
        """Return the class that is registered as `name`. Raise InputError, listing the names, if there is none."""
        if name not in self._classes:
            raise InputError(f"{self._kind} must be one of {', '.join(self._classes)}, got {name[:64]!r}.")
        return self._classes[name]

    def __getitem__(self, name: str) -> type[T]:
        return self._classes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    def __len__(self) -> int:
        return len(self._classes)
