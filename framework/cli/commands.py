"""What every command shares: flags, one-line errors and exit statuses."""

import atexit
import contextlib
import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from absl import flags

from ..base.errors import InputError, StillhouseError, Stopped, suggest
from ..base.files import naming_bad_paths
from ..base.stopping import SIGNALS, listening, signals_held
from .flagfiles import expand_flagfiles, split_overrides

Main = Callable[[list[str], dict[str, str]], int | None]


def run_command(main: Main, own_flags: flags.FlagValues, stoppable: bool = True) -> NoReturn:
    """Parses `own_flags`, calls `main(arguments, config_overrides)` and exits with the right status.

    A `stoppable` command ends on a signal at its next safe place, with status 75; any other ends at once.
    """
    for number in SIGNALS if stoppable else ():  # What a second signal meets while the process winds down.
        signal.signal(number, lambda *_: None)
    with listening() if stoppable else contextlib.nullcontext():
        status = exit_status_of(main, own_flags)
    _exit(status)


def exit_status_of(main: Main, own_flags: flags.FlagValues) -> int:
    """Runs the command of `sys.argv`, and prints what went wrong."""
    try:
        status = _call(main, own_flags)
    except StillhouseError as error:
        print(error if isinstance(error, Stopped) else f"error: {error}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        # A long result fails as it is printed, and not when it is flushed.
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE)
        print(f"error: cannot write the output: {error}" if is_full else traceback.format_exc(), file=sys.stderr)
        status = 1
    return status


def config_from_flags(spec: str, overrides: dict[str, str], *, for_training: bool = True) -> dict[str, Any]:
    """The resolved config of `--config=spec` with its overrides."""
    # Threads that libraries start on import must leave the signals to the main thread.
    with signals_held():
        from ..config.experiment_files import load_config
        from ..config.resolve import resolve_config

        return resolve_config(load_config(spec), overrides, for_training=for_training)


def _call(main: Main, own_flags: flags.FlagValues) -> int:
    overrides, words = split_overrides(expand_flagfiles(sys.argv[1:]))
    if {"-h", "--help", "--helpshort", "--helpfull"} & set(words):
        print(sys.modules[main.__module__].__doc__)
        print("\n".join(f"  --{name}: {own_flags[name].help}" for name in own_flags))
        return 0
    try:
        _, *arguments = own_flags([sys.argv[0], *words])
    except flags.UnrecognizedFlagError as error:
        advice = suggest(error.flagname, own_flags)
        raise InputError(f"there is no flag --{error.flagname}. {advice} Settings are --config.KEY=VALUE.") from None
    except flags.Error as error:
        raise InputError(f"{error}. See --help.") from None
    with naming_bad_paths():
        status = main(arguments, overrides) or 0
    _flush_results()
    return status


def _flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        raise StillhouseError(f"cannot write the results to stdout: {error.strerror}.") from None


def _exit(status: int) -> NoReturn:
    """Skips the interpreter's teardown, in which TensorFlow waits for its peers and a late signal would kill us."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
