"""What a user would write in place of `trainctl serve`: fastapi_server.py FILE.onnx PORT.

It runs on the same uvicorn, without an access log. Its endpoint is a coroutine, which is faster than FastAPI's threads.
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, app = onnxruntime.InferenceSession(sys.argv[1], options), FastAPI()
columns = {own.name: object if "string" in own.type else np.float64 for own in session.get_inputs()}
classes = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])


@app.post("/predict")
async def predict(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    feeds = {name: np.array([row[name] for row in rows], dtype) for name, dtype in columns.items()}
    names, probabilities = session.run(["prediction", "probabilities"], feeds)
    return [
        {"prediction": name, "probabilities": dict(zip(classes, own, strict=True))}
        for name, own in zip(names.tolist(), probabilities.tolist(), strict=True)
    ]


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="error", access_log=False)
