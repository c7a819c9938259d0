"""The routes by which a SageMaker multi-model endpoint loads and unloads models. SageMaker decides on evictions."""

import asyncio
import json
import os
from pathlib import Path

from safeserve.core.errors import Kind, RequestError
from safeserve.hosts.builtin.exchange import Exchange
from safeserve.hosts.builtin.model import ServedModel
from safeserve.hosts.builtin.models import Models
from safeserve.hosts.builtin.version import Origin
from safeserve.wire.message import Reply
from safeserve.wire.render import json_reply

_LARGEST_BODY = 1 << 14
_EXAMPLE = 'Send {"model_name": "NAME", "url": "/opt/ml/models/NAME/model"}.'


class MultiModel:
    def __init__(self, models: Models, root: Path) -> None:
        self._models, self._root = models, root.resolve()

    async def list(self, _: Exchange) -> Reply:
        return json_reply({"models": [_described(model) for model in self._models if model.version]})

    async def describe(self, exchange: Exchange) -> Reply:
        return json_reply(_described(self._models.named(exchange.scope["path_params"]["name"])))

    async def unload(self, exchange: Exchange) -> Reply:
        model = self._models.named(exchange.scope["path_params"]["name"])
        await self._models.remove(model.name)
        return json_reply(_described(model))

    async def load(self, exchange: Exchange) -> Reply:
        name, url = _read_order(await exchange.read(_LARGEST_BODY))
        if self._root not in Path(url).resolve().parents or not Path(url).is_absolute():
            raise RequestError(Kind.INVALID_PARAMETER, f"url must be a path under {self._root}.", url)
        if not os.path.exists(url):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            raise RequestError(Kind.NOT_FOUND, "Nothing is at that url.", url)
        if self._models.find(name):
            raise RequestError(Kind.CONFLICT, "A model of that name is already loaded, or being loaded.", name)
        model = self._models.add(name, Origin(url, copy=False))
        await asyncio.wait([loading := model.load()])
        if model.version:
            return json_reply(_described(model))
        if loading.cancelled() or self._models.find(name) is not model:
            raise RequestError(Kind.CONFLICT, "The model was unloaded while it was being loaded.", name)
        await self._models.remove(name)
        if refusal := loading.result():
            raise RequestError(Kind.NO_MEMORY, refusal.message)
        kind = Kind.NO_MEMORY if model.error_kind is Kind.NO_MEMORY else Kind.INVALID_INPUT
        raise RequestError(kind, f"The model cannot serve: {model.error}")


def _read_order(body: bytearray) -> tuple[str, str]:
    try:
        order = json.loads(body)
    except (ValueError, RecursionError):
        raise RequestError(Kind.INVALID_BODY, f"The body is not valid JSON. {_EXAMPLE}") from None
    if not isinstance(order, dict) or order.keys() != {"model_name", "url"}:
        raise RequestError(Kind.INVALID_BODY, _EXAMPLE)
    if not all(isinstance(each, str) and 0 < len(each) <= 1024 and each.isprintable() for each in order.values()):
        raise RequestError(Kind.INVALID_PARAMETER, "model_name and url must be text of up to 1,024 characters.")
    if "/" in order["model_name"]:
        raise RequestError(Kind.INVALID_PARAMETER, "model_name cannot hold a slash.", order["model_name"])
    return order["model_name"], order["url"]


def _described(model: ServedModel) -> dict[str, str]:
    return {"modelName": model.name, "modelUrl": model.origin.address}
