"""Runs the host tools that have no library."""

import subprocess

from agent.kernel.netlink import KernelError


def run(*arguments: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(arguments, input=stdin, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"cannot run {arguments[0]}: {error}") from error
    if done.returncode:
        raise KernelError(f"{' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout
