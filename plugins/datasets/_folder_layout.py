"""Where a folder of images keeps its splits, and whether their labels are in subfolders' names or in a file."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from framework import InputError, log
from framework.internal import ABSENT, Labels, Listing, list_images, visible_entries

from ._cub import is_cub, read_cub
from ._label_files import Columns, Examples, ImageNames, UnrelatedError, read_label_file
from ._roles import SPLIT_NAMES, TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES, UnlabelledError, refuse_archives

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
WHOLE_FOLDER = "."
BESIDE_THE_SPLIT = ("{}.csv", "{}.tsv", "{}.jsonl", "{}_labels.csv")
INSIDE_THE_SPLIT = ("{}.csv", "labels.csv", "metadata.csv", "metadata.jsonl", "_classes.csv", "{}_annotations.txt")
# Tiny-ImageNet's file has no header, and a box follows the label.
ANNOTATION_COLUMNS = Columns("1", "2")
# This many evaluation rows that all have one label are a form to fill in, as a competition's sample is.
PLACEHOLDER_ROWS = 10
# Fewer images than this, beside archives, only illustrate a download.
ILLUSTRATIONS = 10
LIKE_A_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})(sets?|data|images)?(?![a-z])", re.IGNORECASE)


class Layout:
    """Call `training` first: how its labels are kept decides how the other splits are found."""

    def __init__(self, root: Path, columns: Columns, find_label_files: bool) -> None:
        if not root.is_dir():
            raise InputError(f"dataset.data_dir is {root}, which is not a folder. Correct the path.")
        is_kaggles = (root / KAGGLE_IMAGENET).is_dir() and not (root / "train").is_dir()
        self._root = root / KAGGLE_IMAGENET if is_kaggles else root
        self._columns, self._finds_label_files = columns, find_label_files
        entries = visible_entries(self._root)
        self._folders = {entry.name.lower(): Path(entry) for entry in entries if entry.is_dir()}
        self._files = {entry.name.lower(): Path(entry) for entry in entries if not entry.is_dir()}
        self._listings: dict[Path, Listing] = {}
        self._listed: dict[str, Examples] = {}
        self._training_table: Examples | None = None
        self.objections: list[str] = []
        # The usual names of splits that are there.
        self.found = {name for name in SPLIT_NAMES if name in self._folders}

    def training(self, stated: str, table: Path | None) -> Examples:
        with_table = {name for name in SPLIT_NAMES if self._table_beside(name)}
        name = stated or next((name for name in TRAINING_NAMES if name in self.found), "")
        if not name and not table and is_cub(self._root):
            self._listed = read_cub(self._root)
            self.found = {name for name, examples in self._listed.items() if examples.files}
            return self._listed["train"]
        name = name or next((name for name in TRAINING_NAMES if name in with_table), WHOLE_FOLDER)
        listing = self._listing(name, table)
        if len(listing.images()) < (ILLUSTRATIONS if listing.folder == self._root else 1):
            refuse_archives(self._root)
        if not listing.loose and not listing.by_subfolder:
            raise InputError(f"{listing.folder} is empty: it has no image. Arrange it as train/CLASS/ and val/CLASS/.")
        own_folder = listing.folder != self._root or name == WHOLE_FOLDER
        if not table and own_folder and not listing.loose and len(listing.by_subfolder) > 1:
            if name == WHOLE_FOLDER and not stated:
                self._check_holds_classes(listing)
            examples = _by_subfolder(listing)
            self._object_to_empty_folders(listing)
            for beside in self._tables_to_compare(name, listing.folder):
                examples = examples._replace(splits=self._splits_in(beside, listing, examples) or examples.splits)
            if name == WHOLE_FOLDER:
                self.found = set()
            return self._training_rows(examples, listing)
        if not (table := table or self._table(name, listing.folder)):
            return self._without_labels(listing)
        self.found |= with_table
        examples = self._training_table = self._by_table(table, listing)
        labels = {label.lower() for label in examples.classes if label}
        if not self._columns.label and labels and labels <= set(SPLIT_NAMES):
            raise InputError(f"the labels in {table} are names of splits. Add a column of classes, headed 'label'.")
        if examples.all_differ and not self._columns.label:
            raise InputError(
                f"no two rows of {table} have the same label; they begin {examples.classes[:3]}. Set "
                "dataset.label_column to the column of the classes."
            )
        return self._training_rows(examples, listing)

    def _without_labels(self, listing: Listing) -> Examples:
        """Loose images, or a lone subfolder such as `unlabelled`. A table of an unusual name may hold their labels."""
        examples = Examples(listing.folder, listing.loose, [""] * len(listing.loose))
        examples = examples if listing.loose else _by_subfolder(listing)
        of_other_splits = {self._table_beside(name) for name in SPLIT_NAMES}
        tables = set(self._tables_near(listing.folder)) - of_other_splits if self._finds_label_files else ()
        has_a_class = not Labels(listing.folder, examples.classes, examples.describe).are_withheld
        if tables or has_a_class or (listing.loose and listing.by_subfolder):
            hint = " If the images have no labels, set dataset.find_label_files=false." if tables else ""
            raise InputError(self._why_no_labels(listing, "train") + hint)
        return examples

    def _tables_near(self, folder: Path) -> list[Path]:
        return [file for each in (folder, self._root) for kind in ("*.[ct]sv", "*.jsonl") for file in each.glob(kind)]

    def _training_rows(self, examples: Examples, listing: Listing) -> Examples:
        """Rows that a column gives to other splits become those splits."""
        for name in sorted(set(examples.splits) - set(TRAINING_NAMES)):
            if listing.folder != self._root and name in self.found:
                raise InputError(
                    f"the labels of {listing.folder} give images to the split '{name}', which {self._root} has too. "
                    "Rename one of the two."
                )
            self._listed[name] = examples.of_splits([name])
            self.found.add(name)
        return examples.of_splits(TRAINING_NAMES) if examples.splits else examples

    def evaluation(self, name: str, table: Path | None, role: str, classes: Collection[str]) -> Examples:
        if name in self._listed and table in (None, self._listed[name].source):
            return self._listed[name]
        listing = self._listing(name, table)
        has_classes = listing.folder != self._root and any(folder in classes for folder in listing.by_subfolder)
        stated = table is not None
        if not stated and (self._training_table or listing.loose or not has_classes):
            table = self._table(name, listing.folder)
        if not listing.loose and not listing.by_subfolder:
            raise UnlabelledError(f"{listing.folder} is empty: it has no image. Fill it, or remove it.")
        if table:
            examples = self._by_table(table, listing)
            if len(set(examples.splits)) > 1:
                examples = examples.of_splits(VALIDATION_NAMES if name.lower() in VALIDATION_NAMES else TEST_NAMES)
            self._check_holds_labels(examples, role, stated)
            return examples
        if not has_classes and len(listing.by_subfolder) <= 1:
            raise UnlabelledError(self._why_no_labels(listing, role))
        if listing.loose:
            raise InputError(self._why_no_labels(listing, role))
        self._object_to_empty_folders(listing)
        return _by_subfolder(listing)

    def _object_to_empty_folders(self, listing: Listing) -> None:
        for folder in listing.empty_subfolders:
            if visible_entries(folder):  # Such as a folder of documents.
                log.info("%s holds no image, so it is not a class.", folder)
            else:
                self.objections.append(
                    f"{folder} holds no image, so a class is missing. A copy may have been cut off. Fill the folder, "
                    "or remove it."
                )

    def _listing(self, name: str, table: Path | None) -> Listing:
        """A split that is only a file of labels has its images anywhere in the dataset's folder."""
        if (self._root / name).is_dir():
            folder = self._root / name
        elif usual := self._folders.get(name.lower()) or self._folders.get(f"{name.lower()}_images"):
            folder = usual
        elif table or self._table_beside(name):
            folder = self._root
        else:
            raise InputError(f"{self._root} has no folder '{name}'. Its folders are {list(self._folders)[:20]}.")
        if folder not in self._listings:
            self._listings[folder] = list_images(folder)
        return self._listings[folder]

    def _table_beside(self, name: str) -> Path | None:
        names = [pattern.format(name.lower()) for pattern in BESIDE_THE_SPLIT if self._finds_label_files]
        return next((self._files[name] for name in names if name in self._files), None)

    def _table(self, name: str, folder: Path) -> Path | None:
        if not self._finds_label_files:
            return None
        places = [self._table_beside(name), *(folder / pattern.format(name) for pattern in INSIDE_THE_SPLIT)]
        if name == "val" and self._root.match(KAGGLE_IMAGENET):
            places.append(self._root.parents[2] / "LOC_val_solution.csv")
        return next((place for place in places if place and place.is_file()), None)

    def _by_table(self, table: Path, listing: Listing) -> Examples:
        images = ImageNames(listing, self._root)
        is_annotations = table.name.endswith("_annotations.txt") and not any(self._columns[:2])
        examples = read_label_file(table, images, ANNOTATION_COLUMNS if is_annotations else self._columns)
        if unnamed := images.count - len(examples.files):
            say = log.info if listing.folder == self._root else log.warning
            say("%s leaves out %d of the %d images in %s.", table, unnamed, images.count, listing.folder)
        return examples

    def _check_holds_labels(self, examples: Examples, role: str, stated: bool) -> None:
        """A competition's file for its test split lacks the label column, or has a placeholder in it."""
        training = self._training_table
        if training and training.heading not in ("", examples.heading) and examples.has_unusual_heading:
            raise UnlabelledError(
                f"{examples.source} has no column '{training.heading}', which holds the labels in {training.source}. "
                f"If its column '{examples.heading}' holds them, give both one heading."
            )
        if not stated and len(examples.classes) >= PLACEHOLDER_ROWS and len(set(examples.classes) - {""}) == 1:
            raise UnlabelledError(
                f"every label in {examples.source} is '{examples.classes[0]}', like a placeholder. If they are true, "
                f"name the file with dataset.{role}_labels."
            )

    def _check_holds_classes(self, listing: Listing) -> None:
        """Without a folder for training, the subfolders may be splits under other names, or whole datasets."""
        splits = [name for name in listing.by_subfolder if LIKE_A_SPLIT.search(name)]
        depth = str(listing.folder).count("/") + 2
        nested = all(file.count("/") > depth for file in listing.images())
        if nested or len(splits) > 1 or self.found:
            raise InputError(
                f"{self._root} has no folder train, and its folders {list(listing.by_subfolder)[:5]} do not look like "
                "classes. Name the splits' folders with dataset.train_split and dataset.test_split, or set "
                "dataset.train_split=. if they are classes."
            )

    def _tables_to_compare(self, name: str, folder: Path) -> list[Path]:
        """Without a folder for training there is no usual name, so any table may hold the labels."""
        if name == WHOLE_FOLDER and self._finds_label_files:
            return [file for key, file in self._files.items() if key.endswith((".csv", ".tsv", ".jsonl"))]
        return [table] if (table := self._table(name, folder)) else []

    def _evaluation_repeats(self, listing: Listing) -> bool:
        """Whether another split's subfolders have names of these, as classes do."""
        others = (self._folders[name] for name in self.found if self._folders[name] != listing.folder)
        return any((folder / name).is_dir() for folder in others for name in listing.by_subfolder)

    def _splits_in(self, table: Path, listing: Listing, examples: Examples) -> list[str]:
        """Each example's split, if a file beside the subfolders has a column of them.

        The file must agree with the subfolders, which may be parts of an archive, or patients, and not classes.
        """
        try:
            stated = read_label_file(table, ImageNames(listing, self._root), self._columns)
            if not any(stated.classes):
                raise UnlabelledError(f"{table} has no label in its label column.")
        except InputError as error:
            if isinstance(error, UnrelatedError) or (
                type(error) is UnlabelledError and self._evaluation_repeats(listing)
            ):
                log.info("The classes are the subfolders of %s, since %s", listing.folder, error)
            else:
                self.objections.append(
                    f"{table} may hold the labels in place of the subfolders {list(listing.by_subfolder)[:5]}, but "
                    f"{error} Choose it with dataset.train_labels, or the subfolders with find_label_files=false."
                )
            return []
        split_of = dict(zip(stated.files, stated.splits, strict=False))
        splits = [split_of.get(file, "train") for file in examples.files] if split_of else []
        folder_of = dict(zip(examples.files, examples.classes, strict=True))
        pairs = {(folder_of[file], label) for file, label in zip(stated.files, stated.classes, strict=True)}
        agrees = len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
        # The subfolders would bring back the labels that the file has left out.
        hides_labels = bool({"", ABSENT} & set(stated.classes)) and (agrees or not stated.has_unusual_heading)
        if (agrees or stated.all_differ) and not hides_labels:
            return splits
        is_doubtful = self._columns.label or not (stated.has_unusual_heading and self._evaluation_repeats(listing))
        if is_doubtful:
            self.objections.append(
                f"{table} groups the images otherwise than the subfolders of {listing.folder} do. Set "
                f"dataset.train_labels={table} to use it, or dataset.find_label_files=false to use the subfolders."
            )
        say = log.warning if is_doubtful else log.info
        say("The subfolders are read as the classes, and not the column '%s' of %s.", stated.heading, table)
        return splits

    def _why_no_labels(self, listing: Listing, role: str) -> str:
        folder = listing.folder
        if listing.loose and listing.by_subfolder:
            cause = f"{listing.loose[0]} is in no class. Move it into a class's folder, or remove it"
        elif listing.loose:
            cause = f"{listing.loose[0]} is in no class, like all of {folder}. Arrange it as {folder.name}/CLASS/"
        else:
            only = folder / next(iter(listing.by_subfolder))
            inner = f"{role}_split={os.path.relpath(only, self._root)}"
            option = f"data_dir={only}" if folder == self._root else f"{inner}, and likewise for the other splits"
            cause = (
                f"all images of {folder} are in '{only.name}', which would be the one class. If that is a folder level "
                f"too many, set dataset.{option}"
            )
        tables = sorted(self._tables_near(folder))
        example = f", such as {tables[0]}," if tables else ","
        return f"{cause}. If the labels are in a CSV file{example} name it with dataset.{role}_labels."


def _by_subfolder(listing: Listing) -> Examples:
    classes = [name for name, files in listing.by_subfolder.items() for _ in files]
    return Examples(listing.folder, listing.images(), classes)
