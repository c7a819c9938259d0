"""The baseline: SetFit called from a TorchServe handler, as its documentation suggests."""

from typing import Any

import torch
from setfit import SetFitModel

model: Any = None


def handle(data: list[dict[str, Any]] | None, context: Any) -> list[Any] | None:
    global model
    if data is None:
        torch.set_num_threads(context.model_yaml_config["threads"])
        model = SetFitModel.from_pretrained(context.model_yaml_config["model"])
        return None
    with torch.inference_mode():
        rows = model.predict_proba([row["body"]["inputs"] for row in data], as_numpy=True, show_progress_bar=False)
    return [[{"label": model.labels[row.argmax()], "score": float(row.max())}] for row in rows]
