"""Builds the fingerprints, class names and preprocessing that a server offers: format 1's and the current ones."""

from collections.abc import Callable
from functools import cached_property

from salt_common.data.class_names import disambiguate_names
from salt_common.errors import InputError
from salt_common.protocol.model_info import Revision
from salt_server.models.fingerprints import create_fingerprint_function
from salt_server.models.model import Model


class RevisionBuilder:
    """Builds the revisions of a model at any split.

    Args:
        model: The model.
        class_count: The number of logits of its traced graph. Classes without names are named by index.
        graph_digest: As for `create_fingerprint_function`.
        has_one_logit: Whether the network has one logit for two classes. A single name is then the second class's.

    Raises:
        InputError: The number of class names is not `class_count`.
    """

    def __init__(self, model: Model, class_count: int, graph_digest: str, *, has_one_logit: bool) -> None:
        self._model = model
        self._class_count = class_count
        self._has_one_logit = has_one_logit
        if len(self._complete_names(model.classes)) != class_count:
            raise InputError(
                f"{model.name} has {class_count} outputs and {len(model.classes)} class names. "
                "List one name per line for each output, with no header."
            )
        self._graph_digest = graph_digest

    @cached_property
    def _compute_fingerprint(self) -> Callable[[str], str]:
        model = self._model
        return create_fingerprint_function(model.network, model.classes, model.preprocessing, self._graph_digest)

    def build_revisions(self, split: str) -> list[Revision]:
        """Return the revisions at `split`, oldest first. Each one hashes all of the weights."""
        model = self._model
        format_1_classes, format_1_preprocessing = model.get_format_1_settings()
        format_1_fingerprint = model.compute_format_1_fingerprint(split)
        classes = disambiguate_names(model.classes)
        return [
            Revision(format_1_fingerprint, self._complete_names(format_1_classes), format_1_preprocessing),
            Revision(self._compute_fingerprint(split), self._complete_names(classes), model.preprocessing),
        ]

    def _complete_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(names) == 1 and self._has_one_logit:
            return f"not {names[0]}", names[0]
        noun = "dimension" if self._model.returns_embedding else "class"
        return names or tuple(f"{noun} {index}" for index in range(self._class_count))
