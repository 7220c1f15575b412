"""The `preftune` command."""

import ctypes
import errno
import io
import logging
import os
import platform
import sys
import time
from typing import NoReturn

from preftune.cli.flags import command_help, overview, read_flags
from preftune.cli.guides import GUIDES
from preftune.cli.results import show
from preftune.commands import COMMANDS
from preftune.console import console_settings, say
from preftune.distributed import Distributed
from preftune.errors import PreftuneError, nearest
from preftune.version import __version__

_HELP = {"-h", "--help"}
_SECONDS_LEFT_TO_THE_FIRST = 10
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_BYTES_KEPT = 2**31 - 1


def run() -> NoReturn:
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected one is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))


def main(arguments: list[str]) -> int:
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except PreftuneError as error:
        # The first process has most likely the same to say, and then all are ended.
        if not Distributed.from_env().is_main:
            time.sleep(_SECONDS_LEFT_TO_THE_FIRST)
        say("error", str(error))
        return error.exit_code
    except KeyboardInterrupt:
        if Distributed.from_env().is_main:
            say("error", "interrupted")
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and error.errno not in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
        ):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or it fails again at the exit
        if isinstance(error, BrokenPipeError):  # as in `preftune score … | head`
            return 141
        say("error", f"cannot write {error.filename or 'the output'}: {error.strerror}.\nMake room.")
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    name, *flags = arguments or ["--help"]
    if name in _HELP or name == "help":
        print(overview())
    elif name == "--version":
        print(f"preftune {__version__}")
    elif name in GUIDES:
        print(_guide(name, flags))
    elif name not in COMMANDS:
        guess = nearest(name, known := [*COMMANDS, *GUIDES])
        remedy = f"Did you mean {guess}?" if guess else f"The commands are {', '.join(known)}."
        raise PreftuneError(f"unknown command {name}.", remedy)
    elif _HELP & set(flags):
        print(command_help(COMMANDS[name], flags))
    else:
        command = COMMANDS[name]
        options = read_flags(command, flags)
        with console_settings(quiet=options.quiet):
            show(command.run(options), options)


def _guide(name: str, arguments: list[str]) -> str:
    guide = GUIDES[name]
    usage = f"preftune {name} {guide.argument}"
    if _HELP & set(arguments):
        return f"usage: {usage}\n\n{guide.summary}"
    if len(arguments) > 1:
        raise PreftuneError(f"{name} takes one argument, but got {len(arguments)}.", f"Write it as {usage}.")
    return guide.text(arguments[0] if arguments else None)


def tune_process() -> None:
    """Settings for the whole process. Only the command makes them: an import must not."""
    # Where DeepSpeed is installed, saving any model imports it, and it greets standard output.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.funcName != "get_accelerator")
    # PEFT imports bitsandbytes, which on import warns of an optional kernel that it cannot download.
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: record.funcName != "<module>")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # Huge pages for large tensors, where Linux grants them on request: far fewer first touches to pay for.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc maps and unmaps each large tensor afresh, and the page faults can take a third of a CPU run."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_BYTES_KEPT)
