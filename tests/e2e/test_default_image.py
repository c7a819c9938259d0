"""The stack of deploy's default image from its pins: real MMS, the real toolkit, and no safeserve installed."""

import pytest

import hosts
import models
from paths import ANY_SPEED, ROOT

pytestmark = pytest.mark.old_stack


def stock_image(home, **env):
    env |= {"HF_HUB_OFFLINE": "1", "SAFESERVE_CACHE_DIR": str(home / "cache")}
    return hosts.toolkit("huggingface", home, ROOT / ".venv-hf/bin/python", **env)


@pytest.mark.parametrize(
    ("mode", "model", "env"),
    [
        ("native", "demo", {}),
        pytest.param("aot", "shallow", ANY_SPEED, marks=pytest.mark.slow),
        pytest.param("default", "shallow", ANY_SPEED, marks=pytest.mark.slow),
    ],
)
def test_setfit_from_todays_libraries_serves(request, tmp_path, mode, model, env):
    demo = request.getfixturevalue(model)
    hosts.unpacked(demo, tmp_path)
    with stock_image(tmp_path, SAFESERVE_COMPILE=mode, **env) as server:
        hosts.assert_serves(server, demo)
        status = server.wait(1200, settled=True)
        assert (status["stack"]["torch"][:5], status["mode"]) == ("2.6.0", mode), status["attempts"]
        hosts.assert_serves(server, demo)


@pytest.mark.slow
def test_a_generator_shares_a_kv_cache(tmp_path):
    folder = models.save_generator(tmp_path / "m", "gemma2", attn_logit_softcapping=None)
    hosts.unpacked(folder, tmp_path, "--compile=off")
    with stock_image(tmp_path) as server:
        assert server.wait()["layout"] == "pooled"
        [answer] = server.post({"inputs": "a", "max_new_tokens": 5, "details": True}).json()
        ids = [token["id"] for token in answer["details"]["tokens"]]
        models.Reference(folder).compare("a", ids, answer["generated_text"][1:], max_new_tokens=5)
