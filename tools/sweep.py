"""Runs an ablation: every arm with every seed. Run again, it skips the finished runs and resumes the rest.

python -m tools.sweep --config=FILE --workdir=DIR --vary=optimizer.name=nesterov,sam --seeds=3 [--config.KEY=VALUE]
python -m tools.sweep --config=FILE --workdir=DIR --tune=schedule.learning_rate=log:0.01:1 --trials=12 --seeds=3
python -m tools.sweep --workdir=DIR --status

The arms are the grid of the --vary flags, crossed with the named arms of the experiment's get_arms(), if it has one.
With --tune, each arm first gets --trials runs, and its best setting on the validation split then gets all the seeds.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from absl import flags

from framework import InputError, log
from framework.internal import local_path, run_command

from .reports.arms import choose_baseline, collect_arms
from .reports.formats import markdown
from .reports.table import make_table
from .sweeps import choosing, local, slurm, tuning
from .sweeps.arms import MAX_RUNS, list_arms
from .sweeps.jobs import jobs_for
from .sweeps.manifest import Run, read_manifest, record_runs
from .sweeps.planning import Planner
from .sweeps.spaces import spaces_of

FLAGS = flags.FlagValues()
flags.DEFINE_string("config", None, "The experiment file.", flag_values=FLAGS)
flags.DEFINE_string("workdir", None, "The sweep's folder.", required=True, flag_values=FLAGS)
flags.DEFINE_multi_string("vary", [], "KEY=A,B,... Repeat it for a grid. Put a list in brackets.", flag_values=FLAGS)
flags.DEFINE_list("arms", [], "Only these of the experiment's named arms.", flag_values=FLAGS)
flags.DEFINE_integer("seeds", 1, "How many seeds, counting up from the config's.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_multi_string(
    "tune", [], "KEY=LOW:HIGH, KEY=log:LOW:HIGH or KEY=A,B,... It may be repeated.", flag_values=FLAGS
)
flags.DEFINE_integer("trials", 12, "How many settings --tune tries for each arm.", lower_bound=1, flag_values=FLAGS)
flags.DEFINE_integer("together", 1, "How many runs with the same batches may share one step.", 1, 64, flag_values=FLAGS)
flags.DEFINE_integer(
    "parallel", None, "Processes at once. Default: one for each GPU, or one.", lower_bound=1, flag_values=FLAGS
)
flags.DEFINE_bool("slurm", False, "Submit the runs as a Slurm job array.", flag_values=FLAGS)
flags.DEFINE_string("sbatch", "", 'Options for sbatch, such as "--gpus=1 --cpus-per-task=8".', flag_values=FLAGS)
flags.DEFINE_bool("accept_code_change", False, "Resume runs whose code has changed.", flag_values=FLAGS)
flags.DEFINE_bool("status", False, "Show each run's state, and start nothing.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> int:
    root = local_path(FLAGS.workdir).absolute()
    if arguments:
        raise InputError(f"'{arguments[0]}' belongs to no flag. Write --vary=KEY=A,B without spaces.")
    if FLAGS.status:
        if not read_manifest(root):
            raise InputError(f"{root} holds no sweep. Give the --workdir of one.")
        _show_states(root)
        return 0
    if not FLAGS.config:
        raise InputError("no experiment was given. Pass --config=FILE, or --status.")
    if FLAGS["trials"].present and not FLAGS.tune:
        raise InputError("--trials counts the settings that --tune tries. Give --tune, or leave it out.")

    environment = dict(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Validation here must not take memory from the runs.
    status = 0
    for runs in _stages(root, overrides):
        record_runs(root, runs)
        jobs = jobs_for(runs, FLAGS.together)
        if FLAGS.slurm and jobs:
            array_id = slurm.submit(jobs, root, FLAGS.sbatch, FLAGS.parallel, environment)
            if any(run.is_trial for job in jobs for run in job.runs):
                slurm.submit_after(
                    array_id,
                    [sys.executable, "-m", f"{__package__}.sweep", *sys.argv[1:]],
                    root,
                    FLAGS.sbatch,
                    environment,
                )
            return 0
        finished = sum(run.state() == "finished" for run in read_manifest(root))
        statuses = local.run_all(jobs, finished, FLAGS.parallel, environment)
        status = 1 if set(statuses) - {0, 75} else max(statuses, default=0)
        if not status and any(run.is_trial and run.needs_work() for run in runs):
            log.info("Another process is still training some trials. Run this command again when they have ended.")
            status = 75
        if status:
            break
    _show_states(root)
    if FLAGS.tune and not status:
        arms = collect_arms([root])
        print("", markdown(make_table(arms, choose_baseline(arms, None))), sep="\n", end="")
    return status


def _stages(root: Path, overrides: dict[str, str]) -> Iterable[list[Run]]:
    arms = list_arms(FLAGS.config, FLAGS.vary, FLAGS.arms, overrides)
    planner = Planner(FLAGS.config, arms, root, FLAGS.accept_code_change)
    if not FLAGS.tune:
        return [planner.all_runs(FLAGS.seeds)]
    choosing.optuna()
    if (count := len(arms) * (FLAGS.trials + FLAGS.seeds)) > MAX_RUNS:
        raise InputError(f"{count} runs are above the limit of {MAX_RUNS:,}. Use fewer trials.")
    fixed = [*overrides, *(flag.removeprefix("config.").partition("=")[0] for flag in FLAGS.vary)]
    return tuning.stages(planner, spaces_of(FLAGS.config, arms, FLAGS.tune, fixed), FLAGS.trials, FLAGS.seeds)


def _show_states(root: Path) -> None:
    runs = read_manifest(root)
    width = max(len(run.title) for run in runs)
    for run in runs:
        print(f"{run.title:{width}}  seed {run.seed}  {run.state():8}  {run.detail()}".rstrip())


if __name__ == "__main__":
    run_command(main, FLAGS)
