"""Clients of the sample backend, good and bad, so that the dashboard has something to show.

Usage: traffic.py HOST:PORT...   Each request goes to any one of these gateways.
"""

import contextlib
import http.client
import itertools
import json
import random
import sys
import threading
import time
import uuid


def post(path, key, token="alice", **body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    if key:
        headers["Idempotency-Key"] = key
    connection = http.client.HTTPConnection(random.choice(sys.argv[1:]), timeout=10)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):  # a gateway is down
        connection.request("POST", path, json.dumps({"amount": 25, **body}), headers)
        connection.getresponse().read()


def once(path, key):
    post(path, key)


def retried(path, key):
    for _ in range(random.randint(2, 3)):
        post(path, key)


def double_click(path, key):
    for _ in range(2):
        threading.Thread(target=post, args=(path, key), kwargs={"slow": True}).start()


def reused_key(path, key):
    post(path, key)
    post(path, key, amount=99)


def refreshed_token(path, key):
    post(path, key)
    post(path, key, token="alice-2")


def no_key(path, key):
    post(path, None)


HABITS = {once: 80, retried: 12, double_click: 3, reused_key: 1, refreshed_token: 1, no_key: 2}
PATHS = {"/payments": 5, "/refunds": 2, "/orders": 2, "/invoices": 1}

post("/payments", "waiting-for-a-person", lose_answer=True)
for habit, path in itertools.product(HABITS, PATHS):
    habit(path, str(uuid.uuid4()))
for turn in itertools.count():
    if turn % 1000 == 0:
        post("/refunds", str(uuid.uuid4()), lose_answer=True)
    [habit], [path] = (random.choices(list(weights), weights.values()) for weights in (HABITS, PATHS))
    habit(path, str(uuid.uuid4()))
    time.sleep(random.expovariate(10))
