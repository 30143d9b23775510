"""Reading what earlier releases stored as if this one had. No other file knows an earlier format.

An option that a stored run lacks counts as today's default. So before a default changes, enter the old one here.
"""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .cache import cache_root
from .checksums import pack_checksums
from .errors import InputError
from .files import digest, read_json
from .secrets import without_secrets
from .text import class_name
from .versions import CONFIG, DECISIONS, IDENTITY, NETWORK

Record = dict[str, Any]

# By plugin, options that an earlier release lacked, with the values that it behaved as.
EARLIER_DEFAULTS: dict[str, Record] = {
    "fitnet": {"adapter": "linear"},
    "image_folder": {"antialias": False, "split_column": False, "joined_labels": True},
    "npz": {"joined_labels": True},
    "imagenet": {"antialias": False},
}
# By plugin, options that are gone, with the value that is gone or None for any. A run resumes without them.
GONE: dict[str, Record] = {
    "attention_transfer": {"align": None},
    "step": {"round_to_zero": None},
    "online": {"image_size": "train"},
    "replay": {"image_size": "train"},
}
# These related each micro-batch, as their `group_size` of 0 did later.
RELATING = ("rkd", "pkt", "similarity", "dist", "mlkd")
EARLIER_RELEASE = "the release of Stillhouse"
# A network's name said that it has no head, or which network it was pruned from.
_MARKS_IN_NAMES = re.compile(r"(?P<headless>_headless$)|_cut_from_(?P<cut_from>[0-9a-f]{8})")
_FINGERPRINTS = {
    "the training data": "training_data",
    "the test data": "test_data",
    "the validation data": "validation_data",
    "the teacher": "teacher",
}


def read_config(file: Path) -> Record:
    """The settings in a config.json."""
    config = CONFIG.read(file)
    del config["format_version"]
    for section in _sections(config):
        _upgrade(section, "", config.get("micro_batch_size", 0))
        if _ignored_its_size(section):
            del section["image_size"]
    return config


def kept_class_names(folder: Path, dataset: Record) -> Record:
    """Overrides for a run with a class that is named as unlabelled images are now, such as "untagged" or "-1"."""
    file = folder / "classes.json"
    names = read_json(file) if dataset.get("class_names") == () and file.is_file() else []
    marks = r"(?i)_*(unlabell?ed|untagged|unannotated|no[ _]label)_*|nan|null|none|n/?a|-1"
    is_affected = isinstance(names, list) and any(re.fullmatch(marks, str(name)) for name in names)
    return {"dataset.class_names": names} if is_affected else {}


def _is_of_hub(sources: list[str] | None) -> bool:
    return any(
        re.search(r"^hf://|config\.json$", str(each)) or Path(each, "model.safetensors").is_file()
        for each in sources or ()
    )


def _ignored_its_size(teacher: Record) -> bool:
    """`image_size` acts only on hub models, and was ignored for any other network."""
    are_files = not _is_of_hub(teacher.get("sources"))
    return (
        teacher.get("name") in ("online", "replay") and are_files and teacher.get("image_size", "nearest") != "nearest"
    )


def read_identity(file: Path) -> Record:
    """The record in a run's identity.json. A fingerprint that cannot be compared with today's is left out."""
    stored = IDENTITY.read(file, settings=dict, fingerprints=dict)
    if stored["format_version"] == IDENTITY.version:
        lists = dict.fromkeys(("at_default", "automatic", "accepted_code_changes", "flaws"), list)
        return IDENTITY.read(file, code=dict, evaluators=dict, files=dict, **lists)
    return _from_third_version(_in_third_version(file), file)


def read_decisions(file: Path, data: dict[str, str]) -> Record:
    """Those in decisions.json, or else what the identity shows. `data` has the fingerprints of today's splits."""
    if file.is_file():
        return DECISIONS.read(file, data=dict, cached_runs=list)
    identity_file = file.with_name("identity.json")
    if read_json(identity_file).get("format_version") == IDENTITY.version:
        raise InputError(f"{file} is missing. Restore it from a copy.")
    record = _in_third_version(identity_file)
    settings, prints, order = record["settings"], record["fingerprints"], record["fingerprints"].get("teacher_order")
    decisions = {key: settings[key] for key in ("micro_batch_size", "precision")} | {
        "data": data | {"train": prints["training_data"]},
        # Without a record the teachers were used as they were given, and with an empty one scoring did not move them.
        "teacher_order": [] if order is None else list(map(int, order.split())) or None,
        "ordered_teachers": read_identity(identity_file)["fingerprints"].get("teacher"),
        "cached_runs": _unrecorded_cached_runs(record) if record["cached_runs"] is None else record["cached_runs"],
        "takes_widths": True,
    }
    if data["validation"] and prints["test_data"] == data["validation"] != data["test"]:
        return decisions | {"test_split": "validation"}
    if settings["holdout"] or prints.get("validation_data") not in (None, data["validation"] or None):
        return decisions
    return decisions | {"validation_split": "validation" if "validation_data" in prints else "none"}


def ending_of(cached_run: str) -> str | None:
    """What tells a cached run from others of its experiment, or None if its folder's name is too old to say."""
    return cached_run.partition("-")[2] or None


def _unrecorded_cached_runs(record: Record) -> list[str]:
    """Those that are as old as the run, the ones with the most code in common first."""
    common = {}
    for file in cache_root().glob("*/*/run/identity.json"):
        with contextlib.suppress(InputError, KeyError):
            if ending_of(name := file.parents[1].name) is None:
                common[name] = len(_in_third_version(file)["code"].items() & record["code"].items())
    return sorted(common, key=lambda name: -common[name])


def _from_third_version(record: Record, file: Path) -> Record:
    """Its code was known by its text, which cannot be compared with a computation."""
    settings, at_default, prints = record["settings"], set(record["at_default"]), record["fingerprints"]
    config = read_config(file.with_name("config.json"))
    for prefix in {key[: key.rfind(".") + 1] for key in settings}:
        at_default |= _upgrade(settings, prefix, settings.get("micro_batch_size", 0))

    if _ignored_its_size(read_json(file.with_name("config.json")).get("teacher") or {}):
        settings.pop("teacher.image_size", None)
    with contextlib.suppress(InputError):
        names = read_json(file.with_name("classes.json"))
        if prints.get("class_names") == digest(names):
            prints["class_names"] = digest(list(map(class_name, names)))

    has_custom_layers = any(name.startswith("custom layer") for name in record["code"])
    # A hub model is converted with its dropout now.
    has_other_fingerprint = {
        "init_from": has_custom_layers or _is_of_hub([config.get("init_from") or ""]),
        "teacher": _is_of_hub((config.get("teacher") or {}).get("sources"))
        or (has_custom_layers and settings.get("teacher.name") not in ("bank", "ema")),
    }
    has_other_fingerprint["teacher"] |= settings.get("teacher.name") == "snapshots"
    code = dict(record["code"])
    for name in (name for name, is_other in has_other_fingerprint.items() if is_other and prints.get(name)):
        code[name] = prints.pop(name)  # It still keeps a report's arms apart.
        settings |= _paths_of(name, config)
    if (order := prints.get("teacher_order", "").split()) == sorted(order, key=int) and order:
        prints["teacher_order"] = ""

    left_open = [key for key in at_default if key == "micro_batch_size" or key.rpartition(".")[2] == "precision"]
    files = {name: value for name, value in code.items() if name.endswith(".py") and not name.startswith("framework")}
    engine = digest({name: value for name, value in code.items() if name.startswith("framework")})
    return IDENTITY.stamp(
        {
            "settings": settings,
            "at_default": sorted(at_default & settings.keys()),
            "automatic": sorted({*record.get("automatic", ()), *left_open}),
            "fingerprints": prints,
            "code": {EARLIER_RELEASE: [digest(code, record["reads"])[:16], "", []]},
            "evaluators": {},
            "files": files | {"framework": engine},
            "accepted_code_changes": record["accepted_code_changes"],
            "flaws": record["flaws"],
        }
    )


def _in_third_version(file: Path) -> Record:
    stored = IDENTITY.read(file, settings=dict, fingerprints=dict)
    if (version := stored["format_version"]) == 3:
        return IDENTITY.read(file, at_default=list, code=dict, reads=dict, accepted_code_changes=list, flaws=list)
    settings, at_default = without_secrets(stored["settings"]), set(stored.get("at_default", ["micro_batch_size"]))
    for prefix in {key[: key.rfind(".") + 1] for key in settings}:
        at_default |= _upgrade(settings, prefix, settings.get("micro_batch_size", 0))

    code, fingerprints = {"framework": f"format version {version}"}, {"init_from": "", "teacher": ""}
    for name, value in stored["fingerprints"].items():
        if name.startswith("the source of "):
            code[name.removeprefix("the source of ")] = value
        elif name.startswith("the contents of "):
            key = name.removeprefix("the contents of ")
            settings[key], fingerprints[key] = "a file", value
        else:
            fingerprints[_FINGERPRINTS.get(name, name)] = value
    has_custom_layers = "a layer of the teacher or of init_from" in stored.get("values", {})
    teacher = settings.get("teacher.name")
    config = read_config(file.with_name("config.json"))
    # It is read at another size now. The run has its weights, so its name is enough.
    if str(config.get("init_from")).startswith("hf://"):
        code["init_from"], settings["init_from"] = fingerprints.pop("init_from"), config["init_from"]
    for name in ("init_from", "teacher"):
        is_of_networks = fingerprints.get(name) and (name == "init_from" or teacher not in ("bank", "ema"))
        if is_of_networks and (version == 1 or has_custom_layers or (name == "teacher" and teacher != "online")):
            code[name] = fingerprints.pop(name)  # It still keeps a report's arms apart.
            settings |= _paths_of(name, config)
    with contextlib.suppress(InputError):
        fingerprints["class_names"] = digest(read_json(file.with_name("classes.json")))

    record = {"settings": settings, "at_default": sorted(at_default), "fingerprints": fingerprints, "code": code}
    flaws = list(_misread_networks(file.parent)) if version == 1 else []
    unrecorded = {"evaluators": {}, "accepted_code_changes": [], "flaws": flaws}
    return record | {"reads": {}, "cached_runs": None, **unrecorded}


def unrecorded_rows(config: Record, examples: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a run without a rows.npz trains on, and those that it holds out."""
    holdout = config["holdout"]
    count = round(holdout * examples) if holdout < 1 else int(holdout)
    held_out = np.sort(np.random.RandomState(0).permutation(examples)[:count])
    return np.delete(np.arange(examples), held_out)[: config["train_examples"] or None], held_out


def network_facts(name: str, facts: Mapping[str, Any], source: str | Path) -> tuple[str, Record]:
    """A stored model's name without marks, and its record in today's format."""
    known = dict(facts)
    if NETWORK.version_of(known, Path(source)) < NETWORK.version:
        known |= known.pop("reading", {}) | {"has_head": not known.pop("headless", False)}
        if "trained_on" in known:
            known["trained_on"] = pack_checksums(np.frombuffer(bytes.fromhex(known["trained_on"]), "<u8"))
        for mark in _MARKS_IN_NAMES.finditer(name):
            known |= {"has_head": False} if mark["headless"] else {"cut_from": mark["cut_from"]}
    return without_marks(name), known


def without_marks(name: str) -> str:
    """The name of a model, or the path of a variable, which may begin with its model's."""
    return _MARKS_IN_NAMES.sub("", name)


def unrecorded_network(run: Path) -> Record:
    """The record of the network of a run that has no network.json. A bit depth that it found may be unknown."""
    config, seen = read_config(run / "config.json"), run / "trained_on.npy"
    keys = ("image_size", "crop", "antialias", "bit_depth", "pixel_range")
    facts = {key: value for key, value in config["dataset"].items() if key in keys}
    facts |= read_json(run / "reading.json") if (run / "reading.json").is_file() else {}
    if config.get("labels_per_class") or config.get("label_noise"):
        facts["label_seed"] = config["seed"] if config.get("label_seed") is None else config["label_seed"]
    if seen.is_file():
        try:
            facts["trained_on"] = pack_checksums(np.load(seen))
        except (ValueError, EOFError) as error:
            raise InputError(f"{seen} is damaged ({error}). Restore it from a copy.") from None
    if (run / "architecture.json").is_file():
        name = read_json(run / "architecture.json")["config"]["name"]
        facts["cut_from"] = network_facts(name, {}, run)[1].get("cut_from")
    return NETWORK.stamp(facts)


def images_of_bank(header: Record, checksums: np.ndarray) -> str:
    """The first format had a bit for each of the training images, whose `checksums` these are."""
    if header["format_version"] > 1:
        return header["trained_on"]
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(header.get("trained_on", "")), np.uint8))
    return pack_checksums(checksums[bits.nonzero()[0]])


def _upgrade(values: Record, prefix: str, micro_batch_size: int) -> set[str]:
    """Brings the section whose keys begin with `prefix` up to date, and returns those at an earlier default."""
    name = values.get(f"{prefix}name")
    if name == "sam" and values.pop(f"{prefix}adaptive", False):
        values |= {f"{prefix}name": "asam", f"{prefix}eta": 0.0, f"{prefix}scale_biases": True}
    for key, gone in GONE.get(str(name), {}).items():
        if gone is None or values.get(prefix + key) == gone:
            values.pop(prefix + key, None)
    earlier = EARLIER_DEFAULTS.get(str(name), {})
    if name in RELATING and not values.get(f"{prefix}group_size"):
        values.pop(f"{prefix}group_size", None)
        earlier = {"group_size": micro_batch_size}
    if name in ("ekg", "l1") and f"{prefix}keep" in values:  # The pruners, and no user's loss of such a name.
        earlier = {"multiple": 1}
    if name is None and f"{prefix}ema_decay" in values:  # The engine's own keys.
        earlier = {"estimate_statistics": "off", "tf32": False}
        earlier |= {"ema_warmup": False} if values[f"{prefix}ema_decay"] else {}
    return {prefix + key for key, value in earlier.items() if values.setdefault(prefix + key, value) == value}


def _paths_of(network: str, config: Record) -> Record:
    """While a network that cannot be compared is where it was, no other file passes for it."""
    listed = config["teacher"].get("sources", ()) if network == "teacher" else [config["init_from"]]
    paths = [path if "://" in path else str(Path(path).absolute()) for path in listed]
    if not paths or not all("://" in path or Path(path).exists() for path in paths):
        return {}
    return {"teacher.sources": paths} if network == "teacher" else {"init_from": paths[0]}


def _sections(section: Record) -> Iterator[Record]:
    yield section
    for value in section.values():
        if isinstance(value, dict):
            yield from _sections(value)


def _misread_networks(run: Path) -> Iterator[str]:
    """The first release took a network's outputs as they stood, whatever their names and their activation."""
    for section in _sections(read_config(run / "config.json")):
        matched = [*section.get("sources", ()), section.get("init_from")]
        for source in map(Path, filter(None, [*matched, section["path"] if section.get("name") == "keras" else None])):
            folders = [each for each in (source, *source.parents[:2]) if (each / "architecture.json").is_file()]
            theirs = _plain_names(folders[0] / "classes.json" if folders else source.with_suffix(".classes.json"))
            ours = _plain_names(run / "classes.json")
            if str(source) in matched and theirs != ours and sorted(theirs) == sorted(ours):
                yield f"the classes of {source} were taken in the wrong order"
            if not folders and _ends_in_a_sigmoid(source):
                yield f"the probabilities of {source} were taken for logits"


def _plain_names(file: Path) -> list[str]:
    return [re.sub(r"[\s_-]+", " ", str(name)).casefold() for name in (read_json(file) if file.is_file() else [])]


def _ends_in_a_sigmoid(file: Path) -> bool:
    with contextlib.suppress(OSError, LookupError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        layer = json.loads(archive.read("config.json"))["config"]
        while "layers" in layer:
            layer = layer["layers"][-1]["config"]
        return layer.get("activation") == "sigmoid"
    return False
