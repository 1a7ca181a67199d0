"""Runs `python -m caba` in two processes on loopback. They fork from a server that has done the imports."""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run(folder, *arguments, fault=None):
    """`fault` is called in the second process before it starts."""
    context, port = multiprocessing.get_context("forkserver"), free_port()
    preloaded = ["_models.language.update", "_workflow.store.propose", "_workflow.store.api"]
    context.set_forkserver_preload(
        [*(f"caba.{n}" for n in preloaded), "transformers.models.llama.modeling_llama"]
    )
    processes = [
        context.Process(target=_member, args=(folder, rank, dict(os.environ), port, arguments, fault))
        for rank in range(2)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(200)
    finally:
        for process in processes:
            process.kill()
    own, other = (Path(folder, f"printed{rank}").read_text() for rank in range(2))
    assert not other
    return SimpleNamespace(statuses=[p.exitcode for p in processes], json=json.loads(own))


def _member(folder, rank, environment, port, arguments, fault):
    import torch

    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ.update(environment | LOOPBACK, MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="2")
    if rank and fault:
        fault()
    with Path(f"printed{rank}").open("w") as sys.stdout:
        sys.argv = ["caba", *map(str, arguments), "--json"]
        runpy.run_module("caba", run_name="__main__")


def dies_while_scoring():
    from caba._workflow.shards import Hand

    Hand.go_on = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def skips_an_anchor():
    from caba._workflow.shards import Hand

    own = Hand._own
    Hand._own = lambda self, anchors: own(self, anchors[anchors != 3])


def builds_another_step():
    from caba._models.language.adapters import AdapterPath

    at = AdapterPath.at
    AdapterPath.at = lambda self, step: at(self, step / 2)


def has_other_files():
    os.chdir("elsewhere")
    Path("..", "printed1").touch()
