"""Folders of images: their files, their classes, and the names that people give to splits."""

import os
import re
from collections.abc import Iterator

from trainctl.core.errors import DataError
from trainctl.core.system import forward_slashes
from trainctl.data.files import reading

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
_SPLIT_WORDS = {
    "train": r"train(ing)?|trn|learn(ing)?|entrenamiento|treino|treinamento|entra[iî]nement|apprentissage",
    "validation": r"val(id(ation|ate|aci[oó]n|ierung)?)?|dev|eval(uation)?",
    "test": r"test(ing|e)?|tst|hold-?out|prueba",
}


def is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def split_of(folder: str) -> str | None:
    """The split that a folder's name speaks of, as Training, seg_test and valset do."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", os.path.basename(folder)).lower()
    found = (
        split
        for split, word in _SPLIT_WORDS.items()
        if re.search(rf"(?<![a-z])({word})(set|data|images|imgs)?(?![a-z])", words)
    )
    return next(found, None)


def entries(folder: str) -> list[str]:
    """Sorted paths, without what systems hide."""
    with reading(folder):
        names = sorted(os.listdir(folder))
    hidden = ("__MACOSX", "Thumbs.db", "desktop.ini")
    return [os.path.join(folder, name) for name in names if not name.startswith(".") and name not in hidden]


def subfolders(folder: str) -> list[str]:
    return list(filter(os.path.isdir, entries(folder)))


def list_files(folder: str, links: bool = True) -> list[str]:
    """At any depth, sorted. With `links`, also behind links to folders, unless they lead back to one above."""

    def walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
        for path in entries(folder):
            if not os.path.isdir(path):
                yield path
            elif (links or not os.path.islink(path)) and not leads_up(real := os.path.realpath(path), above):
                yield from walk(path, (*above, real))

    def leads_up(real: str, above: tuple[str, ...]) -> bool:
        return any(f"{parent}{os.sep}".startswith(os.path.join(real, "")) for parent in above)

    try:
        return sorted(walk(folder, (os.path.realpath(folder),)), key=forward_slashes)
    except RecursionError:
        raise DataError(f"{folder} is nested too deeply.") from None
