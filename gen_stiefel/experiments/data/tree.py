"""Which folders are the classes and the splits. What could be misread is left to the user."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath as Folder
from unicodedata import normalize

from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.text import printable

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # in order of preference
_HARDLY_A_CLASS = re.compile(
    r"(?i)(?<![a-z])(test|e?val|valid|hold.?out|unlabell?ed)(ing|u?ation|set)?(?![a-z])"
)
_FOLDERS_SHOWN = 12


class FolderTree:
    """The folders in which `images` lie.

    A split is a folder whose subfolders are the classes, or a path with `*` for the class.
    """

    def __init__(self, images: Iterable[str]) -> None:
        self.homes: dict[Folder, list[str]] = defaultdict(list)
        for path in images:
            self.homes[as_folder(path.rpartition("/")[0])].append(path)
        self.top = Folder()
        while len(inside := self._subfolders(self.top)) == 1:  # archives often wrap all in one
            (self.top,) = inside

    def splits(self, *given: str | None) -> tuple[Folder, Folder]:
        """The training and test splits. They are the same if there are no test images."""
        train, test = (as_folder(name) if name else None for name in given)
        for split in (train, test):
            if split and not self._classes(split):
                raise self.doubt(f"Inside --data, {split} has no class folders with images.")
        train = train or self._training_split()
        return train, test or self._test_split(train)

    def members(self, split: Folder) -> dict[str, str]:
        """The class of each image in `split`."""
        return {p: name for home, name in self._classes(split).items() for p in self.homes[home]}

    def doubt(self, problem: str) -> ExperimentError:
        """An error that shows what was found, and the flags that settle it."""
        found = [
            f"  {printable(str(home))}/ ({len(self.homes[home]):,})" for home in sorted(self.homes)
        ]
        if (more := len(found) - _FOLDERS_SHOWN) > 1:
            found[_FOLDERS_SHOWN // 2 : -_FOLDERS_SHOWN // 2] = [f"  ... {more:,} more"]
        return ExperimentError(
            f"{problem} These folders hold images:\n{'\n'.join(found)}\n"
            "Pass --train-split and --test-split. Each is a folder whose subfolders are the "
            f"classes, such as '{self.top}', or a path with * for the class, such as "
            f"'{self.top / '*/train'}'. Give both the same to test on a fifth of it."
        )

    def _training_split(self) -> Folder:
        inside = self._subfolders(self.top)
        if not any(_HARDLY_A_CLASS.search(f.name) for f in inside) and self._is_flat(self.top):
            return self.top
        for folder in inside:
            if folder.name.lower() in _TRAIN and self._classes(folder) and self._is_flat(folder):
                return folder
        raise self.doubt("It is unclear which folders are the classes.")

    def _test_split(self, train: Folder) -> Folder:
        beside = [f for f in self._subfolders(train.parent) if f != train]
        usual = [f for name in _TEST for f in beside if f.name.lower() == name]
        trained = self._classes(train)
        for home in sorted(self.homes):
            if home in trained:
                is_clear = not any(name.lower() in _TEST for name in home.parts[len(train.parts) :])
            else:
                is_clear = train.is_relative_to(home) or any(map(home.is_relative_to, usual))
            if not is_clear:
                raise self.doubt(f"It is unclear what {printable(str(home))}/ is for.")
        return next(filter(self._classes, usual), train)  # a test split may have no labels

    def _subfolders(self, folder: Folder) -> list[Folder]:
        depth = len(folder.parts)
        below = (home for home in self.homes if folder in home.parents)
        return sorted({folder / home.parts[depth] for home in below})

    def _classes(self, split: Folder) -> dict[Folder, str]:
        pattern = split.parts if "*" in split.parts else (*split.parts, "*")
        return {
            home: home.parts[pattern.index("*")]
            for home in self.homes
            if len(home.parts) >= len(pattern)
            and all(part in ("*", name) for part, name in zip(pattern, home.parts, strict=False))
        }

    def _is_flat(self, split: Folder) -> bool:
        return all(home.parent == split for home in self._classes(split))


def as_folder(name: str) -> Folder:
    return Folder(normalize("NFC", name))  # macOS spells accents differently
