"""Labels that are kept in a file."""

import itertools
import shutil
from pathlib import Path

import pytest

from framework import Experiment, InputError
from framework.data.label_texts import check_label_texts
from tests.support import dataset, encoded, examples_of, picture, put_file, refused

SECTION = {"name": "image_folder", "data_dir": "data", "image_size": 8}
IMAGES = [encoded(picture(number, 4, 4)) for number in range(8)]
ROWS = [(2, "sea lion"), (0, "éléphant"), (3, "éléphant"), (1, "sea lion")]
EXPECTED = [(IMAGES[number], label) for number, label in ROWS]


def table(row, header="", rows=ROWS):
    return header + "".join(row.format(*cells) for cells in rows)


def write(text, name="train.csv", folder="train"):
    for number in range(4):
        put_file(f"data/{folder}/{number}.png", IMAGES[number])
    put_file("data/val/éléphant/7.png", IMAGES[7])
    put_file(f"data/{name}", text)


def training(**options):
    loaded = dataset(**SECTION, **options)
    for objection in loaded.objections:
        raise InputError(objection)
    return examples_of(loaded, loaded.train)


@pytest.mark.parametrize(
    "text",
    [
        table("{}.png,{}\n", "image,label\n"),
        table("{}.png,{}\n"),
        table("{}.png;{}\r\n;\r\n", "\ufeffZoo, spring;\r\n\r\nDatei;Tier\r\n"),
        table('"{}.png";"{}"\n', 'sep=;\n"image";"label"\n'),
        table("{}.png\t{}\r", "File Name\tClass\r"),
        table(" {}.png , {} \n", "image , label\n"),
        table(",{}.png,{},,\n", "2\n,photo,animal,,\n"),
        table("{1},{0}\n", "label,id\n"),
        table("{0},{1}\n"),
        table("1,{0}.png,{1},note\n", "id,filename,category,remark\n"),
        table("{0},{0},{1}\n", ",image_id,breed\n"),
        table("train\\{}.png,{}\n", "path,label\n"),
        table('./train/{}.png "{}"\n'),
    ],
)
def test_a_table_as_people_save_it(text):
    write(text)
    assert training() == EXPECTED


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("Train.CSV", "train"),
        ("train_labels.csv", "train/images"),
        ("train/labels.csv", "train/images"),
        ("train/metadata.csv", "train"),
        ("train.csv", "train_images"),
        ("train.csv", "images"),
    ],
)
def test_the_usual_places(name, folder):
    write(table("{}.png,{}\n", "image,label\n"), name, folder)
    assert training() == EXPECTED


def test_numbers_as_labels_are_in_numeric_order_and_are_not_taken_for_names():
    write(table("{},{}\n", "id,label\n", [(0, 10), (1, 2), (2, 2), (3, 1)]))
    put_file("data/val.csv", "id,label\n7,10\n")
    loaded = dataset(**SECTION)
    assert loaded.class_names == ("1", "2", "10")
    assert (loaded.train.labels.tolist(), loaded.test.labels.tolist()) == ([2, 1, 1, 0], [2])


def test_options_name_another_file_and_its_columns():
    write(table("{0}.png,0.png,x,{1}\n", "scan,mask,site,finding\n"), "sheet.csv")
    with refused("sheet.csv", "dataset.train_labels"):
        training()
    with refused("'scan', 'mask'", "dataset.file_column"):
        training(train_labels="data/sheet.csv")
    with refused("'site', 'finding'", "dataset.label_column"):
        training(train_labels="data/sheet.csv", file_column="scan")
    assert training(train_labels="data/sheet.csv", file_column="1", label_column="Finding") == EXPECTED


GOOD = table("{}.png,{}\n", "image,label\n")


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        (GOOD + "9.png,sea lion\n", ["line 6", "'9.png'"]),
        ("9.png,sea lion\n" + table("{}.png,{}\n"), ["line 1", "'9.png'"]),
        ("id,label\n9,sea lion\n" + table("{},{}\n"), ["line 2", "'9'"]),
        (GOOD + "val/2.png,sea lion\n", ["line 6", "no image"]),
        (GOOD + "2.png,éléphant\n", ["line 6", "second time"]),
        (GOOD.replace("1.png,sea lion", "1.png,lion, sea"), ["line 5", "quotes"]),
        (GOOD.replace("0.png,", '0.png,"'), ["quotes"]),
        (GOOD.replace("1.png,sea lion", "1.png,Sea Lion"), ["'Sea Lion', 'sea lion'"]),
        ("0.png,1\n1.png,1.0\n2.png,2\n3.png,2\n", ["'1', '1.0'"]),
        (GOOD.replace("éléphant", "sea lion"), ["one class"]),
        (table("{0}.png,picture {0}\n", "image,caption\n"), ["no two rows", "label_column"]),
        (GOOD.encode("cp1252"), ["UTF-8"]),
        (GOOD.encode("utf-16"), ["UTF-8"]),
        (GOOD.replace("png", "jpg"), ["names no image", "2.jpg"]),
        ("", ["names no image"]),
    ],
)
def test_a_table_that_cannot_be_trusted(text, fragments):
    write(text)
    with refused("train.csv", *fragments):
        training()


def test_a_name_that_fits_two_images_is_refused_and_an_image_without_a_row_is_counted(notes):
    write(GOOD, folder="train/x")
    put_file("data/train/x/deeper/0.png", IMAGES[5])
    with refused("line 3", "several images"):
        training()
    put_file("data/train.csv", table("x/{}.png,{}\n"))
    assert training() == EXPECTED and "leaves out 1 of the 5 images" in notes()


def test_splits_that_share_a_folder_must_not_share_an_image():
    write(GOOD, folder="images")
    put_file("data/images/4.png", IMAGES[4])
    put_file("data/test.csv", "image,label\n4.png,sea lion\n")
    loaded = dataset(**SECTION, test_split="test")
    assert examples_of(loaded, loaded.test) == [(IMAGES[4], "sea lion")]
    put_file("data/test.csv", "image,label\n3.png,éléphant\n")
    with refused("3.png is in both"):
        dataset(**SECTION, test_split="test")


def test_subfolders_beside_a_table_are_classes_only_if_it_agrees():
    for number in range(4):
        put_file(f"data/train/{'éléphant' if number < 2 else 'part'}/{number}.png", IMAGES[number])
    put_file("data/val/éléphant/7.png", IMAGES[7])
    by_folder = training()
    put_file("data/train.csv", "0.png,a\n1.png,a\n2.png,b\n3.png,b\n")
    assert training() == by_folder
    put_file("data/train.csv", GOOD)
    with refused("dataset.train_labels", "dataset.find_label_files=false"):
        training()
    assert training(find_label_files=False) == by_folder and training(train_labels="data/train.csv") == EXPECTED


def test_tiny_imagenet():
    for number, wnid in enumerate(["n02", "n01"]):
        put_file(f"data/train/{wnid}/images/{wnid}_0.JPEG", IMAGES[number])
        put_file(f"data/train/{wnid}/{wnid}_boxes.txt", f"{wnid}_0.JPEG\t0\t0\t3\t3\n")
        put_file(f"data/val/images/val_{number}.JPEG", IMAGES[2 + number])
    put_file("data/test/images/test_0.JPEG", IMAGES[4])
    put_file("data/val/val_annotations.txt", "val_0.JPEG\tn02\t0\t1\t2\t3\nval_1.JPEG\tn01\t0\t1\t2\t3\n")
    loaded = dataset(**SECTION)
    assert examples_of(loaded, loaded.train) == [(IMAGES[1], "n01"), (IMAGES[0], "n02")]
    assert examples_of(loaded, loaded.test) == [(IMAGES[2], "n02"), (IMAGES[3], "n01")]


@pytest.mark.parametrize("data_dir", ["data", "data/ILSVRC/Data/CLS-LOC"])
def test_kaggles_imagenet(data_dir):
    for number, wnid in enumerate(["n01", "n02"]):
        put_file(f"data/ILSVRC/Data/CLS-LOC/train/{wnid}/{wnid}_1.JPEG", IMAGES[number])
        put_file(f"data/ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_{number}.JPEG", IMAGES[2 + number])
    put_file("data/ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_1.JPEG", IMAGES[4])
    rows = "ILSVRC2012_val_1,n01 1 2 3 4 n01 2 2 3 3 \nILSVRC2012_val_0,n02 1 2 3 4 \n"
    put_file("data/LOC_val_solution.csv", "ImageId,PredictionString\n" + rows)
    loaded = dataset(**SECTION | {"data_dir": data_dir})
    assert examples_of(loaded, loaded.train) == [(IMAGES[0], "n01"), (IMAGES[1], "n02")]
    assert examples_of(loaded, loaded.test) == [(IMAGES[3], "n01"), (IMAGES[2], "n02")]


def test_cub():
    names = ["001.Albatross", "002.Auklet"]
    for number in range(4):
        put_file(f"data/images/{names[number // 2]}/{number}.jpg", IMAGES[number])
    put_file("data/images.txt", "".join(f"{n + 1} {names[n // 2]}/{n}.jpg\n" for n in range(4)))
    put_file("data/classes.txt", f"1 {names[0]}\n2 {names[1]}\n")
    put_file("data/image_class_labels.txt", "1 1\n2 1\n3 2\n4 1\n")
    put_file("data/train_test_split.txt", "4 0\n3 1\n2 1\n1 0\n")
    loaded = dataset(**SECTION)
    assert examples_of(loaded, loaded.train) == [(IMAGES[1], names[0]), (IMAGES[2], names[1])]
    assert examples_of(loaded, loaded.test) == [(IMAGES[0], names[0]), (IMAGES[3], names[0])]
    put_file("data/train_test_split.txt", "4 0\n3 1\n2 1\n")
    with refused("train_test_split.txt", "number 1"):
        dataset(**SECTION)


def competition(test_table):
    write(table("{0}.png,{1},{1}\n", "image,sex,target\n", [(0, 0), (1, 0), (2, 1), (3, 1)]))
    put_file("data/valid.csv", "image,target\n7.png,1\n")
    for number in range(10):
        put_file(f"data/test/t{number}.png", IMAGES[5])
    put_file("data/test.csv", test_table)
    Path("data/val").rename("data/valid")


@pytest.mark.parametrize(
    ("heading", "values", "cause"), [("sex", "01" * 5, "no column 'target'"), ("target", "0" * 10, "placeholder")]
)
def test_a_competitions_test_file_is_not_taken_for_labels(heading, values, cause, notes):
    competition(table("t{}.png,{}\n", f"image,{heading}\n", enumerate(values)))
    loaded = dataset(**SECTION)
    assert examples_of(loaded, loaded.test) == [(IMAGES[7], "1")] and cause in notes()


def test_a_named_test_file_may_have_one_label():
    competition(table("t{}.png,{}\n", "image,label\n", enumerate("0" * 10)))
    assert dataset(**SECTION, test_labels="data/test.csv").test.labels.tolist() == [0] * 10


def test_names_of_splits_are_not_classes():
    write("image,part\n0.png,train\n1.png,train\n2.png,test\n3.png,test\n")
    with refused("train.csv", "names of splits"):
        training()


def test_a_heading_is_not_taken_for_the_image_of_that_name():
    write(table("{},{}\n", "image,label\n"))
    put_file("data/train/image.png", IMAGES[5])
    assert training() == EXPECTED


def test_the_parts_of_an_archive_beside_a_table_of_any_name_are_not_classes():
    for number in range(4):
        put_file(f"data/part_{number // 2}/{number}.png", IMAGES[number])
    put_file("data/skin_metadata.csv", table("{},{},50\n", "image_id,dx,age\n"))
    with refused("skin_metadata.csv", "part_0", "dataset.train_labels"):
        Experiment({"dataset": SECTION, "model": "linear", "holdout": 1}).check_inputs()
    section = SECTION | {"train_labels": "data/skin_metadata.csv", "label_column": "dx"}
    loaded = Experiment({"dataset": section, "model": "linear"}).stored_dataset
    assert examples_of(loaded, loaded.train) == EXPECTED


def test_other_facts_about_the_images_leave_class_folders_as_they_are(notes):
    for number in range(4):
        put_file(f"data/train/{'ab'[number // 2]}/{number}.png", IMAGES[number])
    put_file("data/val/a/7.png", IMAGES[7])
    put_file("data/train/metadata.csv", "file_name,licence\n0.png,x\n1.png,y\n2.png,x\n3.png,y\n")
    assert training() == list(zip(IMAGES, "aabb", strict=False)) and "'licence'" in notes()


@pytest.mark.parametrize(
    ("heading", "values", "roles"),
    [
        ("split", ["train", "Train", "val", "test"], ([0, 1], [3], [2])),
        ("fold", ["test", "train", "train", "test"], ([1, 2], [0, 3], None)),
        ("is_valid", ["False", "False", "True", "True"], ([0, 1], [2, 3], None)),
    ],
)
@pytest.mark.parametrize("in_subfolders", [False, True])
def test_a_column_of_splits_is_obeyed(heading, values, roles, in_subfolders):
    names = [f"{'ab'[number % 2]}/" * in_subfolders + f"{number}.png" for number in range(4)]
    for name, image in zip(names, IMAGES, strict=False):
        put_file(f"data/{name}", image)
    rows = "".join(f"{names[number]},{value},{'ab'[number % 2]}\n" for number, value in enumerate(values))
    put_file("data/labels.csv", f"image,{heading},label\n{rows}")
    loaded = dataset(**SECTION)
    for split, numbers in zip((loaded.train, loaded.test, loaded.validation), roles, strict=True):
        expected = numbers and {(IMAGES[number], "ab"[number % 2]) for number in numbers}
        assert (split and set(examples_of(loaded, split))) == expected
    put_file("data/labels.csv", f"image,{heading},label\n{rows.replace(f',{values[-1]},b', ',later,b')}")
    with refused("has the split 'later'"):
        Experiment({"dataset": SECTION, "model": "linear", "holdout": 1}).check_inputs()
    assert len(Experiment({"dataset": SECTION | {"split_column": False}, "model": "linear"}).stored_dataset.train) == 4


@pytest.mark.parametrize(
    "text",
    [
        table('{{"file_name": "{}.png", "label": "{}"}}\n'),
        table('{{"id": 7, "file_name": "{}.png", "boxes": {{"a": [1, 2]}}, "labels": ["{}"]}}\r\n\n', "\ufeff"),
    ],
)
def test_json_lines_are_a_table_too(text):
    write(text, "train/metadata.jsonl")
    assert training() == EXPECTED
    write(text + "{", "train/metadata.jsonl")
    with refused("metadata.jsonl", "not a JSON object"):
        training()


@pytest.mark.parametrize(
    ("no", "yes"),
    [
        ("0", "1"),
        ("0.0", "1.0"),
        ("False", "True"),
        ("0.00", "1.00"),
        ("FALSCH", "WAHR"),
        ("nein", "ja"),
        ("-1", "1"),
        ("", "x"),
    ],
)
def test_one_hot_columns_are_classes(no, yes):
    rows = [(number, f"{yes}, {no}" if label == "sea lion" else f"{no}, {yes}") for number, label in ROWS]
    write(table(f"{{}}.png, {{}}, {no}\n", "filename, sea lion, éléphant, unused\n", rows), "train/_classes.csv")
    assert training() == EXPECTED
    write(table("{0}.png,{1},9{0}\n", "filename,sea lion,éléphant,width\n", rows), "train/_classes.csv")
    with refused("['width']", "one-hot"):
        training()
    write(table(f"{{}}.png,{{}},{no}\n", "filename,target,éléphant,unused\n", rows), "train/_classes.csv")
    assert {label for _, label in training()} == {"target", "éléphant"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "image,a,b\n0.png,1,0\n1.png,1,1\n"),
        ("train.csv", "image,label\n0.png,a\n1.png,b\n0.png,b\n"),
        *(
            ("train.csv", f'image,label\n0.png,a\n1.png,b\n3.png,b\n2.png,"a{joint}b"\n')
            for joint in (" ", ", ", ";", "|", "+", "/", " & ")
        ),
        ("train.csv", "image,label\n0.png,a\n1.png,\"['b', 'c']\"\n"),
        ("train.jsonl", '{"image": "0.png", "label": [1]}\n{"image": "1.png", "label": [2, 3]}'),
    ],
)
def test_several_labels_to_an_image_are_refused_as_that(name, text):
    write(text, name)
    shutil.rmtree("data/val")
    with refused(name, "several labels to an image"):
        Experiment({"dataset": SECTION, "model": "linear", "holdout": 1}).check_inputs()


def test_names_of_several_words_are_not_taken_for_several_labels():
    tags = ["clear", "haze", "road", "water", "forest", "farm"]
    free = {" ".join(each) for size in (2, 3, 4) for each in itertools.combinations(tags, size)}
    for names in (free, ["Pleural Effusion", "Edema", "Pleural Effusion, Edema"], ["cat", "dog", "cat,collar"]):
        with refused("several labels", "joined_labels"):
            check_label_texts(names, "")
        check_label_texts(names, "", joined_labels=True)
    check_label_texts({f"{a} {b}" for a, b in itertools.product(tags, ["car", "bus", "van", "truck", "tram"])}, "")
    check_label_texts(["lion", "sea lion", "maillot", "maillot, tank suit", "hen (female)", "C++", "A+", "A"], "")
    check_label_texts([*tags, "baseball", "bat", "baseball bat"], "")


@pytest.mark.parametrize("text", ["image,label\n0.png,a\ngone.png,b\n", "image,label\n0.png,\xe9\n".encode("latin1")])
def test_a_table_that_cannot_be_read_never_leaves_subfolders_for_classes(text):
    for number, folder in enumerate(["train/part1", "train/part2", "val/part1"]):
        put_file(f"data/{folder}/{number}.png", IMAGES[number])
    put_file("data/train.csv", text)
    (objection,) = dataset(**SECTION).objections
    assert "may hold the labels" in objection and not dataset(**SECTION, find_label_files=False).objections


@pytest.mark.parametrize("written", [(["0.0", "1.0", ""], ["0.0", "1.0"]), (["0.0", "1.0"], ["0", "1"])])
def test_whole_numbers_that_pandas_wrote_as_floats_in_one_split_are_the_same_classes(written):
    for offset, (split, labels) in enumerate(zip(("train", "test"), written, strict=True)):
        for number in range(len(labels)):
            put_file(f"floats/{split}/{number}.png", encoded(picture(10 * offset + number, 8, 8)))
        put_file(f"floats/{split}.csv", "image,label\n" + "".join(f"{n}.png,{each}\n" for n, each in enumerate(labels)))
    loaded = dataset(name="image_folder", data_dir="floats", image_size=8)
    assert loaded.train.labels[:2].tolist() == loaded.test.labels.tolist() == [0, 1]
