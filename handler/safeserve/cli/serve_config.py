"""`serve --config FILE`: the server's flags, and each model with its own settings, as YAML."""

import argparse
import difflib
import re
from pathlib import Path
from typing import Any

import yaml

from safeserve.cli.flags import parameter_value
from safeserve.core import settings
from safeserve.core.errors import FatalError
from safeserve.hosts.jvm.manifest import model_name

VERSION = "1"
_PATHS = ("model_store", "ssl_certfile", "ssl_keyfile", "cache_dir")
_REPEATABLE = ("cors_origin", "allowed_host")
_OBJECTS = ("parameters", "prompts")
_SWITCHES = ("access_log",)


class _Loader(yaml.BaseLoader):  # type: ignore[misc]
    """Every value stays text, as in a flag. So `compile: off` is not false, and a name like 007 keeps its zeros."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class Config:
    def __init__(self, path: Path, parser: argparse.ArgumentParser) -> None:
        """`parser` has the server's flags, without the settings. It must raise and not exit."""
        self._path = path
        top = self._by_our_names(self._read(), "It")
        if not re.fullmatch(rf"{VERSION}(\.0+)?", str(version := top.pop("version", ""))):
            has = f"version {version}" if version else "no version"
            raise FatalError(f"{path} has {has}, and this safeserve reads files that start with `version: {VERSION}`.")
        self.models: dict[str, str] = {}
        self.own_settings: dict[str, dict[str, Any]] = {}
        for name, entry in self._mapping(top.pop("models", {}), "models").items():
            self._add_model(name, entry)
        flags = vars(parser.parse_args([]))
        self.flags = self._parse({name: top.pop(name) for name in list(top) if name in flags}, parser)
        self.settings = self._settings(top, "", list(flags))

    def _read(self) -> Any:
        try:
            return yaml.load(self._path.read_bytes(), _Loader)
        except OSError as error:
            raise FatalError(f"{self._path} cannot be read: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:  # Its own message would quote the line, which may hold the key.
            where = f"line {error.problem_mark.line + 1}"
            is_alias = "alias" in f"{error.context} {error.problem}"
            problem = "a value that starts with * needs quotes" if is_alias else error.problem
            raise FatalError(f"{self._path} is not valid YAML at {where}: {problem}.") from None
        except yaml.YAMLError:
            raise FatalError(f"{self._path} is not text in UTF-8 or UTF-16.") from None

    def _mapping(self, value: Any, what: str) -> dict[str, Any]:
        if not isinstance(value or {}, dict):
            raise FatalError(f"{self._path} is not understood. {what} must hold lines like `name: value`.")
        return value or {}

    def _by_our_names(self, value: Any, what: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for written, each in self._mapping(value, what).items():
            if (name := written.lstrip("-").replace("-", "_")) in found:
                raise FatalError(f"{self._path} gives {name} twice.")
            is_path = name in _PATHS and each and isinstance(each, str)
            found[name] = str(self._path.parent / Path(each).expanduser()) if is_path else each
        return found

    def _add_model(self, name: str, entry: Any) -> None:
        own = {"model": entry} if isinstance(entry, str) else self._by_our_names(entry, name)
        if not isinstance(model := own.pop("model", ""), str):
            raise FatalError(f"In {self._path}, the model of {name} must be one folder, archive or Hub id.")
        if model and model_name(name) != name:
            raise FatalError(f"In {self._path}, {name} cannot be a model's name. Call it {model_name(name)}.")
        if model:  # A path starts from the file's own folder, wherever the server is started.
            beside = self._path.absolute().parent / Path(model).expanduser()
            is_path = beside.exists() or model.startswith(".") or Path(model).exists()
            self.models[name] = str(beside) if is_path else model
        self.own_settings[name] = self._settings(own, f" of {name}", ["model"])

    def _parse(self, given: dict[str, Any], parser: argparse.ArgumentParser) -> dict[str, Any]:
        arguments = []
        for name, value in given.items():
            values = value if isinstance(value, list) and name in _REPEATABLE else [value]
            if not all(isinstance(each, str) and each for each in values):
                raise FatalError(f"In {self._path}, {name} must have a value, and only one.")
            flag = name.replace("_", "-")
            arguments += [self._switch(flag, each) if name in _SWITCHES else f"--{flag}={each}" for each in values]
        try:
            return vars(parser.parse_args(arguments))
        except argparse.ArgumentError as error:
            raise FatalError(f"In {self._path}, {str(error).removeprefix('argument --')}.") from None

    def _switch(self, flag: str, text: str) -> str:
        try:
            return f"--{flag}" if settings.boolean(text) else f"--no-{flag}"
        except ValueError as error:
            raise FatalError(f"In {self._path}, {flag} must be {error}.") from None

    def _settings(self, given: dict[str, Any], whose: str, other_keys: list[str]) -> dict[str, Any]:
        for name in given.keys() - settings.FIELDS.keys():
            close = difflib.get_close_matches(name, [*settings.FIELDS, *other_keys, "models"], n=1)
            hint = f"Did you mean {close[0]}?" if close else "`safeserve serve --help` lists them."
            raise FatalError(f"In {self._path}, {name}{whose} is no flag or setting. {hint}")
        texts = {name: _as_given(name, each) for name, each in given.items()}
        read = settings.checked(texts, lambda name: f"In {self._path}, {name}{whose}")
        return texts | {name: read.get(name, {}) for name in _OBJECTS if name in texts}


def _as_given(name: str, value: Any) -> Any:
    if isinstance(value, dict) and name in _OBJECTS:
        return {key: _typed(key, each) for key, each in value.items()} if name == "parameters" else value
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _typed(parameter: str, value: Any) -> Any:
    """The loader has left every value as text."""
    if isinstance(value, dict):
        return {key: _typed(parameter, each) for key, each in value.items()}
    return [_typed(parameter, each) for each in value] if isinstance(value, list) else parameter_value(parameter, value)
