"""The files of a folder or an archive, and which of them are the user's images."""

import os
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from gen_stiefel.experiments.errors import ExperimentError, reason

REPORT_PAGE, REPORT_HEADING = "report.md", "# Report of gen-stiefel runs"

# HEIC is listed so that, without a Pillow plugin, it is refused rather than left out in silence.
IMAGE_NAME = re.compile(r"(?i)\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe?g|png|p[bgnp]m|tiff?|webp)\Z")
_LITTER = re.compile(r"(^|/)(\.|__MACOSX|@eaDir|\$RECYCLE\.BIN)")
_PLOT = re.compile(r"(errors|curves|figure)-\d+\.png\Z")
_TAR_PADDINGS = range(tarfile.BLOCKSIZE, 2**20 + 1, tarfile.BLOCKSIZE)  # up to `tar -b 2048`


@dataclass(frozen=True)
class Files:
    """Relative paths with forward slashes, in the order that is quickest to read."""

    paths: Collection[str]
    read: Callable[[str], bytes]

    def images(self) -> list[str]:
        """All image files but hidden ones and the plots of our own reports."""
        pages = (path for path in self.paths if posixpath.basename(path) == REPORT_PAGE)
        ours = (page for page in pages if self.read(page).startswith(REPORT_HEADING.encode()))
        reports = {posixpath.dirname(page) for page in ours}
        return [
            path
            for path in self.paths
            if IMAGE_NAME.search(path)
            and not _LITTER.search(path)
            and not (_PLOT.search(path) and posixpath.dirname(path) in reports)
        ]


@contextmanager
def open_files(source: Path, zip_names: str = "utf-8") -> Iterator[Files]:
    """The files under a folder, or in a zip or tar archive, which is never unpacked to disk."""
    with ExitStack() as stack:
        try:
            if source.is_dir():
                files = Files(list(_walk(source)), lambda path: (source / path).read_bytes())
            elif source.suffix.lower() == ".zip":
                files = _zip_files(stack.enter_context(_open_zip(source, zip_names)))
            else:
                files = _tar_files(stack.enter_context(tarfile.open(source)))
        except Exception as error:  # each kind of compression raises its own
            why = reason(error).rstrip(":")
            raise ExperimentError(
                f"{source} is not a folder or an intact zip or tar file: {why}."
            ) from error
        yield files


def _walk(folder: Path, prefix: str = "", above: Collection[Path] = ()) -> Iterator[str]:
    """Follows links to folders, except those that lead back up."""
    if (real := folder.resolve()) not in above:
        for name, is_folder in sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder)):
            if not is_folder:
                yield prefix + name
            elif not _LITTER.match(name):
                yield from _walk(folder / name, f"{prefix}{name}/", {*above, real})


def _open_zip(source: Path, encoding: str) -> zipfile.ZipFile:
    """macOS writes names in UTF-8 without saying so, and Windows in the format's own code page."""
    try:
        return zipfile.ZipFile(source, metadata_encoding=encoding)
    except UnicodeDecodeError:
        return zipfile.ZipFile(source)


def _zip_files(archive: zipfile.ZipFile) -> Files:
    entries = {_tidy(entry.filename): entry for entry in archive.infolist() if not entry.is_dir()}
    return Files(entries, lambda path: archive.read(entries[path]))


def _tar_files(tar: tarfile.TarFile) -> Files:
    members = {_tidy(member.name): member for member in tar if not member.isdir()}
    # tarfile takes any missing, blank or broken header for the end. A true end has a second blank
    # block, and blank padding up to a record. Reading it also checks a compressed file's sum.
    rest = cast("IO[bytes]", tar.fileobj).read(_TAR_PADDINGS.stop)
    if any(rest) or len(rest) not in _TAR_PADDINGS:
        raise tarfile.ReadError("it stops early, or has over 1 MiB of padding")
    return Files(members, lambda path: cast("IO[bytes]", tar.extractfile(members[path])).read())


def _tidy(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")
