"""Lets an old version of the tokenizers library read the tokenizer.json of a new one."""

import tokenizers

from safeserve.checkpoint import older_tokenizers
from safeserve.checkpoint.older_tokenizers import Described
from safeserve.core.errors import FatalError
from safeserve.diagnostics.stack import release

OLD = release(tokenizers.__version__) < (0, 20)


def suit_installed_version(described: Described) -> None:
    """In place. Raises FatalError where that cannot be done."""
    if why := older_tokenizers.why_unreadable(described, release(tokenizers.__version__)):
        raise FatalError(f"The tokenizer {why}, which tokenizers {tokenizers.__version__} cannot follow. Upgrade it.")
    if OLD:
        older_tokenizers.rewrite(described)
