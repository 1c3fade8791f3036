"""Runs the graph without `ros2 launch`.

Each node is forked from this process after it has loaded the libraries, so the nodes share that
memory and a restart is quick.
"""

import importlib
import logging
import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.process import BaseProcess
from threading import Event

import numpy as np

from endo_nav.geometry.transforms import apply_left_increment
from endo_nav.nodes.bringup.graph import (
    SHUTDOWN_TIMEOUT_S,
    RestartPolicy,
    convert_exit_status,
    convert_shutdown_status,
)

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05


def preload_nodes(node_names: Iterable[str]) -> None:
    """Load everything that the forked nodes can share."""
    for name in node_names:
        importlib.import_module(f"endo_nav.nodes.{name}")
    apply_left_increment(np.eye(4), np.zeros(6))  # Numba initializes itself on the first call


def supervise_nodes(
    commands: Mapping[str, list[str]], run_node: Callable[[str, list[str]], None], stop: Event
) -> int:
    """Fork `run_node(name, argv)` for each command, and return the graph's exit status.

    All nodes are stopped when `stop` is set, or when one exits and is not restarted.
    """

    def start_node(name: str) -> BaseProcess:
        process = multiprocessing.get_context("fork").Process(
            target=run_node, args=(name, commands[name])
        )
        process.start()
        return process

    processes = {name: start_node(name) for name in commands}
    restart_policy = RestartPolicy()
    exit_statuses: list[int] = []
    try:
        while not exit_statuses and not stop.wait(_POLL_INTERVAL_S):
            for name, process in processes.items():
                return_code = process.exitcode
                if return_code is None or stop.is_set():
                    continue
                if restart_policy.should_restart(return_code):
                    logger.warning("Restarting the %s node (return code %d)", name, return_code)
                    processes[name] = start_node(name)
                else:
                    exit_statuses.append(convert_exit_status(return_code))
    finally:
        for process in processes.values():
            process.terminate()
        for process in processes.values():
            process.join(SHUTDOWN_TIMEOUT_S)
            process.kill()
            process.join()
    exit_statuses += [convert_shutdown_status(each.exitcode or 0) for each in processes.values()]
    return next((status for status in exit_statuses if status), 0)
