"""One process of a sweep. Its only argument is the JSON that `Job.command` makes."""

import json
from typing import Any

from absl import flags

import framework
from framework import DivergedError, InputError, internal, log
from framework.internal import config_from_flags, run_command

FLAGS = flags.FlagValues()


def main(arguments: list[str], overrides: dict[str, str]) -> int:
    order = json.loads(arguments[0])
    runs = {run["workdir"]: run for run in order["runs"]}
    configs = {workdir: _config_of(run) for workdir, run in runs.items()}
    given = _flags_of(order["runs"][0])
    options = {"source": given["--config"], "accept_code_change": "--accept_code_change" in given}
    outcomes = framework.train_together(configs, stop_at_step=order["stop_at_step"], **options)  # type: ignore[arg-type]
    diverged = [workdir for workdir, outcome in outcomes.items() if isinstance(outcome, DivergedError)]
    for workdir in diverged:
        log.warning("%s: %s", workdir, outcomes[workdir])
    # For a trial, diverging is a result like any other.
    return DivergedError.exit_status if any(not runs[workdir]["is_trial"] for workdir in diverged) else 0


def _flags_of(run: dict[str, Any]) -> dict[str, str]:
    return dict(flag.partition("=")[::2] for flag in run["flags"])


def _config_of(run: dict[str, Any]) -> dict[str, Any]:
    """A run reads the experiment file only when its turn comes, which may be after an edit."""
    given = _flags_of(run)
    overrides = {key.removeprefix("--config."): value for key, value in given.items() if key.startswith("--config.")}
    config = config_from_flags(given["--config"], overrides)
    if internal.settings_digest(config) != run["planned"]:
        raise InputError(
            f"{given['--config']} gives other settings than when its sweep began. Undo the edit and run the sweep's "
            "command again, or give the new settings another workdir."
        )
    return config


if __name__ == "__main__":
    run_command(main, FLAGS)
