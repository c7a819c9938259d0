"""The texts that some models expect before their input, such as "query: "."""

from dataclasses import dataclass, field

from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import EncoderOptions, PromptOptions

# Cohere's and NVIDIA's input types, and the names that models give to the prompt for each.
_QUERY = ("query", "search_query")
_DOCUMENT = ("document", "passage", "corpus", "search_document")
_OTHER_TYPES = ("classification", "clustering")


@dataclass(frozen=True)
class Prompts:
    default: str = ""
    by_name: dict[str, str] = field(default_factory=dict)

    def find(self, options: EncoderOptions) -> str:
        """The caller's own prompt, the one that the caller names, or the model's default."""
        if not isinstance(options, PromptOptions):
            return self.default
        if options.prompt is not None:
            return options.prompt
        if options.prompt_name is None:
            return self.default if options.input_type is None else self._for_type(options.input_type)
        if options.prompt_name not in self.by_name:
            message = f"prompt_name must be one of the model's prompts: {', '.join(self.by_name) or 'it has none'}."
            raise RequestError(Kind.INVALID_PARAMETER, message, options.prompt_name)
        return self.by_name[options.prompt_name]

    def _for_type(self, input_type: str) -> str:
        """Clients send a type to every model, and many models need no prompt for it."""
        for names in (_QUERY, _DOCUMENT):
            if input_type in names:
                return next(filter(None, map(self.by_name.get, (input_type, *names))), "")
        known = dict.fromkeys((*_QUERY, *_DOCUMENT, *_OTHER_TYPES, *self.by_name))
        if input_type not in known:
            raise RequestError(Kind.INVALID_PARAMETER, f"input_type must be one of {', '.join(known)}.", input_type)
        return self.by_name.get(input_type, self.default)


def route(options: EncoderOptions) -> str | None:
    """Whether the texts are each a `query` or a `document`, for a model that has other modules for each."""
    if not isinstance(options, PromptOptions):
        return None
    if options.prompt_name is not None:
        return options.prompt_name if options.prompt_name in ("query", "document") else None
    return "query" if options.input_type in _QUERY else "document" if options.input_type in _DOCUMENT else None
