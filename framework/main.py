"""Trains, evaluates, prunes, checks or debugs an experiment, or lists the plugins.

python -m framework.main --config=experiments/cifar_kd.py [--config.KEY=VALUE ...] [--flagfile=FILE]
"""

import json

from absl import flags

from .base.errors import InputError
from .base.files import local_path
from .cli.commands import config_from_flags, run_command

FLAGS = flags.FlagValues()
flags.DEFINE_string("config", None, "The experiment file, or a run's config.json.", flag_values=FLAGS)
flags.DEFINE_string("workdir", None, "The run's folder. Default: runs/<experiment>-<hash>.", flag_values=FLAGS)
flags.DEFINE_enum(
    "mode", "train", ["train", "eval", "prune", "check", "debug", "list"], "What to do.", flag_values=FLAGS
)
flags.DEFINE_integer("stop_at_step", None, "Save and exit after this step or round.", lower_bound=0, flag_values=FLAGS)
flags.DEFINE_bool("accept_code_change", False, "Resume a run whose code has changed.", flag_values=FLAGS)
flags.DEFINE_string("profile_steps", None, "FIRST,LAST: trace these steps for TensorBoard.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    # The engine is imported late: the signal handlers must be in place during TensorFlow's slow import.
    if arguments:
        raise InputError(f"'{arguments[0]}' belongs to no flag. Write --name=value, and lists as a,b,c.")
    workdir = local_path(FLAGS.workdir) if FLAGS.workdir else None
    spec = FLAGS.config or (workdir and (workdir / "config.json").is_file() and str(workdir / "config.json"))
    if FLAGS.mode == "list":
        from .cli.listing import describe_plugins

        print(describe_plugins(config_from_flags(spec, overrides)["plugins"] if spec else overrides.get("plugins", ())))
        return
    if not spec:
        raise InputError("no experiment was given. Pass one, such as --config=experiments/quickstart.py.")
    if FLAGS.profile_steps is not None:
        overrides = overrides | {"profile_steps": FLAGS.profile_steps}
    config = config_from_flags(spec, overrides, for_training=FLAGS.mode != "eval")

    from .hardware.cluster import current_cluster
    from .modes import debugging, pruning, scoring, training

    accept = FLAGS.accept_code_change
    if FLAGS.mode == "check":
        result = json.dumps(
            training.check(config, workdir, source=spec, accept_code_change=accept), indent=2, default=str
        )
    elif FLAGS.mode == "debug":
        result = "\n".join(map(json.dumps, debugging.debug(config, FLAGS.stop_at_step or 1)))
    elif FLAGS.mode == "eval":
        result = json.dumps(scoring.evaluate(config, workdir, source=spec))
    else:
        work = pruning.prune if FLAGS.mode == "prune" else training.train
        result = json.dumps(
            work(config, workdir, stop_at_step=FLAGS.stop_at_step, source=spec, accept_code_change=accept)
        )
    if current_cluster().is_chief:
        print(result)


if __name__ == "__main__":
    run_command(main, FLAGS)
