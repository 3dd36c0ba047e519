"""Rejects a single-valued option that is repeated. The parser would silently keep only its last value."""

from collections import Counter
from typing import Any

from typer.core import TyperGroup

from salt_common.errors import InputError


class UniqueOptionGroup(TyperGroup):
    """A command group that raises InputError if a subcommand's single-valued option occurs more than once."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        """Resolve the subcommand as Typer does, and then check its arguments for repeated options."""
        name, command, arguments = super().resolve_command(ctx, args)
        if command is not None:
            # With resilient parsing, all other usage errors are left to the command's own parse.
            context = command.context_class(command, parent=ctx, resilient_parsing=True)
            _, _, occurrences = command.make_parser(context).parse_args(list(arguments))
            for option, count in Counter(occurrences).items():
                if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                    raise InputError(f"{option.opts[0]} takes one value, but was given {count} times. Give it once.")
        return name, command, arguments
