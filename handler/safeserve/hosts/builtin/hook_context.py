"""A hook's third argument. It has the names of TorchServe's context, and its request is number 0."""

from pathlib import Path
from typing import Any


class HookContext:
    def __init__(self, model_name: str, folder: Path, request_id: str, headers: dict[str, str]) -> None:
        self.model_name, self.request_ids = model_name, {0: request_id}
        self.system_properties = {"model_dir": str(folder), "gpu_id": None, "batch_size": 1, "server_name": "safeserve"}
        self.manifest: dict[str, Any] = {}
        self.model_yaml_config: dict[str, Any] = {}
        self.metrics = None
        self.request_processor = [self]  # It has that object's two ways to read a header too.
        self._headers = headers | {name.title(): value for name, value in headers.items()}
        self._reply_headers: dict[str, str] = {}

    def get_request_id(self, idx: int = 0) -> str | None:
        return self.request_ids.get(idx)

    def get_request_property(self, key: str) -> str | None:
        return self._headers.get(key.lower())

    def get_request_properties(self) -> dict[str, str]:
        return self._headers

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self.get_request_property(key)

    def get_all_request_header(self, idx: int) -> dict[str, str]:
        return self._headers

    def add_response_property(self, key: str, value: str) -> None:
        self._reply_headers[key] = value

    def set_response_header(self, idx: int, key: str, value: str) -> None:
        self._reply_headers[key] = value

    def get_response_headers(self, idx: int = 0) -> dict[str, str]:
        return self._reply_headers

    def set_response_content_type(self, idx: int, value: str) -> None:
        self._reply_headers["content-type"] = value

    def get_response_content_type(self, idx: int) -> str | None:
        return self._reply_headers.get("content-type")

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        """On every host, safeserve sets the status itself."""

    def set_all_response_status(self, code: int = 200, phrase: str = "") -> None:
        """On every host, safeserve sets the status itself."""
