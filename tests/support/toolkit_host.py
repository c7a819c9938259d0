"""Runs a SageMaker toolkit's own launcher, changed only to stay on loopback, out of /etc, and with its own server."""

import os
import sys
import time
from pathlib import Path

import psutil
from sagemaker_inference import utils

write_file = utils.write_file
utils.write_file = lambda path, text: write_file(path, text.replace("0.0.0.0", "127.0.0.1") + os.environ["PROPERTIES"])


def own_server(*_):
    path = Path(os.environ["TMPDIR"], ".model_server.pid")
    for _ in range(600):
        if path.exists() and (pid := path.read_text()):
            return psutil.Process(int(pid))
        time.sleep(0.1)
    raise TimeoutError("the server did not start")


if sys.argv[1] == "pytorch":
    from sagemaker_pytorch_serving_container import torchserve

    torchserve.TS_CONFIG_FILE, torchserve._retrieve_ts_server_process = "host.properties", own_server
    torchserve.start_torchserve()
else:
    from sagemaker_inference import model_server

    model_server.MMS_CONFIG_FILE, model_server._retry_retrieve_mms_server_process = "host.properties", own_server
    if sys.argv[1] == "huggingface":
        from sagemaker_huggingface_inference_toolkit import mms_model_server

        mms_model_server.start_model_server()
    else:
        model_server.start_model_server(sys.argv[1])
