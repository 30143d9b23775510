"""Starting from a network for other classes or another size, and using a run on other images."""

import csv
import json
from pathlib import Path

import keras
import numpy as np
import pytest

import framework
from tests.known_teachers import NAMES, arrays, draw, expected_logits, folders, nearest_colour, stored
from tests.support import command, encoded, picture, refused, tiny

RESNET = {"name": "resnet", "depth": 8}


@pytest.mark.slow
@pytest.mark.parametrize("model", [RESNET, "pretrained"])
def test_a_new_head_keeps_everything_else_at_any_size(model):
    source = framework.Experiment(tiny(dataset=arrays(), model=RESNET, seed=7)).student
    source.assign({name: array + 0.25 for name, array in source.arrays().items()})
    config = tiny(dataset=folders([0, 1, 2], size=12), model=model, init_from=stored(source.model))
    with refused("12 outputs", "3 classes", "new_head=true"):
        framework.check(config)
    first, again, other = (framework.Experiment(config | {"new_head": True, "seed": seed}) for seed in (0, 0, 1))
    for name, array in source.arrays().items():
        assert np.array_equal(first.student.arrays()[name], array) != name.startswith("fc/"), name
    assert first.student.model.get_layer("normalise").offset == source.model.get_layer("normalise").offset
    heads = [each.student.arrays()["fc/kernel"] for each in (first, again, other)]
    assert heads[0].shape == (64, 3) and np.array_equal(heads[0], heads[1]) and not np.array_equal(heads[0], heads[2])
    assert first.identity.fingerprints == other.identity.fingerprints


@pytest.mark.slow
def test_a_nested_network_is_fine_tuned_resumed_and_read_back():
    nested = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 64, -2), nearest_colour(features=8)])
    config = tiny(dataset=folders([3, 4], size=12), model="pretrained", init_from=stored(nested), new_head=True)
    config |= {"batch_size": 4, "epochs": 4}
    framework.train(config, "run", stop_at_step=3)
    summary = framework.train(config, "run")
    assert summary["final"]["accuracy"] == 1
    assert summary["weights_sha256"] == framework.train(config, "unbroken")["weights_sha256"]
    assert framework.load_network("run").input_shape == (None, 12, 12, 3)


def test_what_a_new_head_cannot_do_is_refused():
    flat = keras.Sequential(
        [keras.Input((6, 6, 3)), keras.layers.Flatten(), keras.layers.Dense(4), keras.layers.Dense(2)]
    )
    with refused("(6, 6, 3)", "do not allow", "image_size"):
        framework.check(tiny(dataset=arrays(), model="pretrained", init_from=stored(flat), new_head=True))
    with refused("new_head", "init_from"):
        framework.check(tiny(new_head=True))


def test_init_from_is_matched_by_name_or_refused():
    config = tiny(dataset=folders(), model="pretrained", init_from=stored(nearest_colour(), names=NAMES))
    assert framework.evaluate(config)["accuracy"] == 1
    matched = framework.Experiment(config).identity.digest
    stored(nearest_colour(), names=["lion", *NAMES[1:]])
    assert framework.Experiment(config).identity.digest != matched
    for mode in (framework.train, framework.evaluate):
        with refused("its class 0 is 'lion'", "new_head=true"):
            mode(config)


def trained():
    """A run whose normalisation, unlike its weights, is the dataset's."""
    config = tiny(dataset=folders(range(4)), model=RESNET, epochs=25, batch_size=32)
    return config, framework.train(config, "run")


@pytest.mark.slow
def test_a_finished_run_is_evaluated_on_other_data_with_its_own_normalisation_and_classes(notes):
    config, _ = trained()
    other = folders([2, 0], root="other")
    images, labels = draw(4, [2, 0], seed=2)
    logits = framework.load_network("run")(images.astype(np.float32)).numpy()[:, [2, 3]]  # Of ant, bee, owl, zebra.
    expected = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(4), labels])
    result = json.loads(command("--workdir=run", "--mode=eval", "--config.dataset.data_dir=other").stdout)
    assert result["examples"] == 4 and result["loss"] == pytest.approx(expected, rel=1e-3, abs=1e-6)
    with refused("its class 2 is 'owl'"):
        framework.evaluate(config | {"dataset": folders([1, 3, 4, 5], root="strangers")}, "run")
    with refused("model.depth"):
        framework.evaluate(config | {"dataset": other, "model": {"name": "resnet", "depth": 14}}, "run")
    with refused("other settings"):
        framework.train(config | {"dataset": other}, "run")


@pytest.mark.slow
def test_predictions_are_those_of_evaluation_and_names_stay_text():
    for split in ("train", "val"):
        for number, name in enumerate(["=1+1", "007", "cat"] * 2):
            Path("photos", split, name).mkdir(parents=True, exist_ok=True)
            photo = picture(number + len(split), 30 + number, 41)
            Path("photos", split, name, f"{number}.jpg").write_bytes(encoded(photo, "JPEG"))
    dataset = {"name": "image_folder", "data_dir": "photos", "image_size": 8}
    loss = framework.train(tiny(dataset=dataset, batch_size=3), "run")["final"]["loss"]
    Path("@odd, name.png").write_bytes(encoded(picture(0)))
    lines = command("run", "photos/val", "@odd, name.png", module="tools.predict").stdout.splitlines()
    *rows, odd = csv.DictReader(lines)
    assert odd["file"] == "'@odd, name.png" and {odd[f"class_{n}"] for n in (1, 2, 3)} == {"'=1+1", "'007", "cat"}
    answers = [{row[f"class_{n}"].lstrip("'"): float(row[f"probability_{n}"]) for n in (1, 2, 3)} for row in rows]
    assert all(list(each.values()) == sorted(each.values(), reverse=True) for each in answers)
    given = [each[Path(row["file"]).parent.name] for row, each in zip(rows, answers, strict=True)]
    assert len(given) == 6 and -np.log(given).mean() == pytest.approx(loss, rel=1e-4)


def test_a_predictor_of_open_size_and_bad_files():
    image = draw(1)[0]
    Path("a.png").write_bytes(encoded(image[0]))
    Path("bad.png").write_bytes(b"text")
    with refused("--image_size"):
        framework.Predictor(stored(nearest_colour(size=None)))
    predictor = framework.Predictor("teacher.keras", image_size=8)
    ((_, probabilities),) = predictor.probabilities([Path("a.png")])
    np.testing.assert_allclose(probabilities, keras.ops.softmax(expected_logits(image))[0], atol=1e-4)
    for file in ("bad.png", "absent.png"):
        with refused(file):
            list(predictor.probabilities([Path("a.png"), Path(file)]))


def test_the_depth_of_16_bit_images_is_never_guessed():
    Path("deep.png").write_bytes(encoded(np.full((8, 8), 128 << 4, np.uint16)))
    with refused("deep.png", "--bit_depth"):
        list(framework.Predictor(stored(nearest_colour())).probabilities([Path("deep.png")]))
    ((_, probabilities),) = framework.Predictor("teacher.keras", bit_depth=12).probabilities([Path("deep.png")])
    np.testing.assert_allclose(
        probabilities, keras.ops.softmax(expected_logits(np.full((1, 8, 8, 3), 128)))[0], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"new_head": True}])
def test_an_adapted_normalisation_survives_every_copy(changes):
    normalisation, images = keras.layers.Normalization(), draw(24, size=12)[0].astype("float32")
    normalisation.adapt(images)
    layers = [keras.Input((8, 8, 3)), normalisation, keras.layers.GlobalAveragePooling2D()]
    layers.append(keras.layers.Dense(3, kernel_initializer="zeros"))
    config = tiny(dataset=folders([0, 1, 2], size=12), model="pretrained", init_from=stored(keras.Sequential(layers)))
    config |= changes | {"epochs": 1}
    framework.train(config, "run")
    models = [framework.load_network("run", which) for which in ("final", "last")]
    for model in (framework.Experiment(config).student.model, *models):
        np.testing.assert_allclose(model.layers[0](images), normalisation(images), atol=1e-5)


def test_numbered_folders_are_names_too_and_a_list_of_names_must_fit():
    numerals = [str(number) for number in range(4)]
    config = tiny(dataset=folders([1, 2, 3], numerals), model="pretrained")
    with refused("its class 0 is '0', but the dataset's is '1'"):
        framework.check(config | {"init_from": stored(nearest_colour([0, 1, 2]), names=numerals[:3])})
    with refused("3 classes, but 4 names"):
        framework.check(config | {"init_from": stored(nearest_colour([0, 1, 2]), names=numerals)})


def test_layers_that_were_stored_frozen_are_named_and_can_be_unfrozen(notes):
    model = nearest_colour([0, 1, 2])
    model.get_layer("stage1").trainable = False
    config = tiny(dataset=folders([0, 1, 2]), init_from=stored(model))
    frozen, thawed = (
        framework.Experiment(config | {"model": {"name": "pretrained", "unfreeze": each}}) for each in ([], ["stage*"])
    )
    assert (frozen.student.parameters, thawed.student.parameters) == (12, 24) and notes().count("stored frozen") == 1
