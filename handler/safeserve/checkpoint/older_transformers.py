"""What a config.json that a newer transformers saved needs, so that an older one means the same by it."""

from typing import Any

from packaging.version import Version

from safeserve.core.errors import FatalError


def config_changes(config: dict[str, Any], version: str) -> dict[str, Any]:
    """Raises FatalError where that version of transformers cannot follow the config."""
    release = Version(version).release[:2]
    for name, value, since in (("is_causal", False, (5, 2)), ("use_bidirectional_attention", True, (4, 57))):
        if config.get(name) is value and since > release and not config.get("auto_map"):
            raise FatalError(f"config.json sets {name}, which transformers {version} would ignore. Upgrade it.")
    if release >= (5, 0) or not (rope := dict(config.get("rope_parameters") or {})):
        return {}
    # Version 4 does not know this key, and would serve with its default positions instead.
    theta, scaled = rope.pop("rope_theta", None), rope.get("rope_type") != "default"
    if theta is None or rope.get("partial_rotary_factor", 1) != 1 or (scaled and release < (4, 45)):
        raise FatalError(f"config.json has rope_parameters that transformers {version} cannot follow. Upgrade it.")
    return {"rope_theta": theta} | ({"rope_scaling": rope} if scaled else {})
