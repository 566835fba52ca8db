"""Text as bytes, cut into parts that do not overlap, and batches of windows from them."""

import sysconfig
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.errors import ExperimentError, require_memory

_SHARES = 20  # one is for validation, one for testing, and the rest for training
_PIECE_BYTES = 2**14  # at least, unless a share is shorter


@dataclass(frozen=True)
class Corpus:
    """The "train", "validation" and "test" bytes, each drawn from all along the text."""

    parts: dict[str, Tensor]
    checksum: int

    @classmethod
    def read(cls, source: Path | None, context: int, outputs: Path) -> Corpus:
        """Read a file, a folder but for the `outputs` in it, or else Python's standard library."""
        text = _read(_files(source.expanduser(), outputs) if source else _standard_library())
        if not text:
            raise ExperimentError(f"There is no text in {source}. It takes plain text in UTF-8.")
        if len(text) < (least := _SHARES * (context + 1)):
            raise ExperimentError(
                f"{source} is too short: it has {len(text):,} bytes of text, and --context "
                f"{context} needs {least:,}, since validation and testing each take a twentieth."
            )
        rounds = max(1, len(text) // (_SHARES * max(_PIECE_BYTES, 16 * context)))
        whole = torch.frombuffer(text, dtype=torch.uint8)
        pieces = whole[: len(text) - len(text) % (rounds * _SHARES)].view(rounds, _SHARES, -1)
        parts = {"train": pieces[:, :-2], "validation": pieces[:, -2], "test": pieces[:, -1]}
        return cls({name: part.flatten() for name, part in parts.items()}, zlib.crc32(text))


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    optional = {"site-packages", "dist-packages", "test", "idle_test"}
    return sorted(p for p in root.rglob("*.py") if optional.isdisjoint(p.relative_to(root).parts))


def _files(source: Path, outputs: Path) -> list[Path]:
    if not source.exists():
        raise ExperimentError(f"There is no {source}. --text takes a file or a folder.")
    if not source.is_dir():
        return [source]
    root, outputs = source.resolve(), outputs.resolve()
    return [
        path
        for path in sorted(root.rglob("*"))
        if path.is_file()
        and not path.is_relative_to(outputs)
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
    ]


def _read(files: list[Path]) -> bytearray:
    require_memory(3 * sum(file.stat().st_size for file in files), "Reading the text")
    contents = {file.read_bytes(): file for file in files}  # a copy would leak into the test part
    if binary := [file for content, file in contents.items() if b"\0" in content]:
        console.print(f"Not UTF-8 text, and left out: {len(binary):,} file(s), such as {binary[0]}")
    return bytearray(b"\n").join(text for text in contents if text.strip() and b"\0" not in text)


@dataclass
class Windows:
    """Batches of `size` windows, whose labels are the bytes that come next."""

    corpus: Corpus
    held_out_name: str
    context: int
    size: int
    steps: int
    scored_bytes: int
    device: torch.device
    unit: str = "bytes"

    def __post_init__(self) -> None:
        self._train, self._held_out = (
            self.corpus.parts[name].to(self.device).unfold(0, self.context + 1, stride)
            for name, stride in (("train", 1), (self.held_out_name, self.context))
        )

    def training(self, seed: int, augmented: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """`steps` batches of random windows. Text is never augmented."""
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(self._train), (self.steps, self.size), generator=generator)
        return (_shifted(self._train[batch]) for batch in starts.to(self.device))

    def evaluation(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Windows spread evenly over the held-out part. No byte is scored twice."""
        count = min(len(self._held_out), max(1, self.scored_bytes // self.context))
        chosen = torch.arange(count, device=self.device) * len(self._held_out) // count
        return map(_shifted, self._held_out[chosen].split(self.size))


def _shifted(windows: Tensor) -> tuple[Tensor, Tensor]:
    return windows[:, :-1].long(), windows[:, 1:].flatten().long()
