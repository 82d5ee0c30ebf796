"""Runs a child process transparently: with acsd's terminal, file descriptors, signals and exit status."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence


def _get_signal_numbers(*names: str) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


_FORWARDED_SIGNALS = _get_signal_numbers("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# A terminal also sends these directly to the child. Agents quit on a second Ctrl-C, so they must not be duplicated.
_KEYBOARD_SIGNALS = _get_signal_numbers("SIGINT", "SIGQUIT")


def run_child_process(command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Run `command`, forwarding signals to it. Return its exit code, or the negated number of the fatal signal.

    Raise OSError if the program cannot be started.
    """
    # Signals that are already ignored, as under nohup, stay ignored in the child.
    forwarded = {number for number in _FORWARDED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN}
    pending_signals: list[int] = []
    for number in forwarded:
        signal.signal(number, lambda number, _: pending_signals.append(number))
    # Windows needs the full file name to run the .cmd files that npm installs.
    process = subprocess.Popen(command, executable=shutil.which(command[0]), env=environ, close_fds=False)
    if sys.platform == "win32":
        return process.wait()

    def forward_signal(number: int, _: object = None) -> None:
        if process.returncode is None:
            os.kill(process.pid, number)

    awaited = forwarded | {signal.SIGCHLD}
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    else:
        # The sender is unknown on this platform. If there is a terminal, assume that it sent any keyboard signal.
        for number in forwarded - _KEYBOARD_SIGNALS if _has_terminal() else forwarded:
            signal.signal(number, forward_signal)
    for number in pending_signals:
        forward_signal(number)
    while not _poll_child_exit(process, blocking=sys.platform != "linux"):
        if sys.platform == "linux":
            signal_info = signal.sigwaitinfo(awaited)
            if signal_info.si_signo in forwarded and (
                signal_info.si_pid or signal_info.si_signo not in _KEYBOARD_SIGNALS
            ):
                forward_signal(signal_info.si_signo)
    return process.returncode


def start_background_thread(function: Callable[[], None]) -> threading.Thread:
    """Start a thread with all signals blocked, so that it cannot consume one that `run_child_process` waits for."""
    thread = threading.Thread(target=function, daemon=True)
    if sys.platform == "win32":
        thread.start()
        return thread
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return thread


def exit_with_child_status(code: int) -> None:
    """Exit with the status `code` from `run_child_process`.

    SIGINT is reraised, because a shell aborts a loop or script on Ctrl-C only if the command was killed by it.
    """
    if code == -signal.SIGINT and sys.platform != "win32":
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
    raise SystemExit(code if code >= 0 else 128 - code)


def _poll_child_exit(process: "subprocess.Popen[bytes]", blocking: bool) -> bool:
    """Return whether `process` has exited. If `blocking` is set, first wait until it exits or is stopped."""
    changed_pid, status = os.waitpid(process.pid, os.WUNTRACED | (0 if blocking else os.WNOHANG))
    if changed_pid and not os.WIFSTOPPED(status):
        process.returncode = os.waitstatus_to_exitcode(status)
    elif changed_pid and _has_terminal():
        # An agent may suspend only itself on Ctrl-Z. The shell regains the terminal only if acsd is suspended too.
        signal.raise_signal(signal.SIGTSTP)
        os.kill(process.pid, signal.SIGCONT)
    return process.returncode is not None


def _has_terminal() -> bool:
    return os.isatty(0) or os.isatty(2)
