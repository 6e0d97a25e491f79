"""Drives a policy server with openpi's own client, in that package's interpreter.

python openpi_user.py PORT PICTURES.npz  prints what it saw as JSON. The key is in ONEIRO_TOKEN.
"""

import json
import os
import sys

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy


def connect(key):
    return WebsocketClientPolicy("127.0.0.1", int(sys.argv[1]), key)


def failure_of(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


pictures, key = np.load(sys.argv[2]), os.environ["ONEIRO_TOKEN"]
request = {
    "observation/image": pictures["main"],
    "observation/wrist_image": pictures["wrist"],
    "observation/state": pictures["state"],
    "prompt": str(pictures["prompt"]),
    "step": np.int64(0),
}
client = connect(key)
first, second = client.infer(request), client.infer(request)
client.reset()
large = {name: np.zeros((720, 720, 3), np.uint8) for name in request if "image" in name}
seen = {
    "metadata": client.get_server_metadata(),
    "actions": first["actions"].tolist(),
    "dtype": first["actions"].dtype.name,
    "timings": [sorted(reply["server_timing"]) for reply in (first, second)],
    "large": client.infer({**request, **large})["actions"].shape,
    "bad request": failure_of(lambda: client.infer({"prompt": "no pictures"})),
    "bad key": failure_of(lambda: connect("wrong")),
    "afterwards": connect(key).infer(request)["actions"].tolist(),
}
print(json.dumps(seen))
