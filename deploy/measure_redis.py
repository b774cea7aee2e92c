"""The figures in docs/sizing.md: what Redis holds and writes for each record, through a real gateway.

Run from the top of a checkout that has had `make test`:  .venv/bin/python -m deploy.measure_redis
"""

import base64
import contextlib
import os
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import Backend, Gateway, RedisServer, eventually, hang_up

RECORDS = 4200  # just over a power of two, where Redis's hash tables are emptiest
CLIENTS = 6
HEADERS = {"Content-Type": "application/json", "Date": "Mon, 01 Jan 2024 00:00:00 GMT", "X-Request-Id": "x" * 32}


def answering(size):
    return lambda call: call.answer(201, os.urandom(size), HEADERS)


def send(gateway, count):
    headers = {"Authorization": "Bearer token", "traceparent": f"00-{'1' * 32}-{'1' * 16}-01"}
    with gateway.connect() as wire:
        for _ in range(count):
            wire.send(gateway.encode("POST", "/payments", uuid.uuid4(), json={"amount": 25}, headers=headers))
            wire.reply()


def totals(redis, gateway):
    eventually(lambda: redis.info()["aof_buffer_length"] == 0)
    info = redis.info()
    held = info["used_memory"] - info["mem_clients_normal"] - info["mem_aof_buffer"]
    return gateway.metric("idemgw_stored_bytes_sum"), held, info["aof_current_size"], redis.dbsize()


def measure(script, **store):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(Backend(script))
        server = RedisServer(folder / "redis", "--appendonly", "yes", "--auto-aof-rewrite-percentage", 0)
        stack.callback(server.kill)
        redis = server.start().client()
        config = {"upstream": backend.url, "store": {"url": server.url, **store}, "routes": ["POST /payments"]}
        gateway = Gateway(folder / "gateway", config)
        stack.callback(gateway.kill)
        send(gateway.start(), 20)  # loads the scripts and the latency histograms
        before = totals(redis, gateway)
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(send, [gateway] * CLIENTS, [RECORDS // CLIENTS] * CLIENTS))
        *sizes, keys = (after - start for after, start in zip(totals(redis, gateway), before, strict=True))
        assert keys >= RECORDS, "some requests left no record"
        return [size / RECORDS for size in sizes]


def main():
    cases = [(f"{size:,} B body", answering(size), {}) for size in (0, 200, 1000, 4000, 16_400, 66_000)]
    key = base64.b64encode(os.urandom(32)).decode()
    cases += [("1,000 B body, encrypted", answering(1000), {"encryption_keys": [key]}), ("None: unknown", hang_up, {})]
    print("| Answer | Record | Redis memory | Formula | Append-only file |\n| --- | ---: | ---: | ---: | ---: |")
    for name, script, store in cases:
        record, held, appended = measure(script, **store)
        sized = (f"{record:,.0f}", f"{1.25 * record + 200:,.0f}") if record else ("", "")
        print(f"| {name} | {sized[0]} | {held:,.0f} | {sized[1]} | {appended:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
