"""The run folder: what it holds, and how it is written so that a crash loses nothing."""

import json
import os
import pickle
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from filelock import FileLock, Timeout

from gen_stiefel.experiments.errors import Diverged, ExperimentError, RunInUse, reason
from gen_stiefel.experiments.events import write_events
from gen_stiefel.experiments.settings import Settings, flag

FORMAT = 3
"""Every release reads all earlier formats. A new setting defaults to what they did."""

Record = dict[str, Any]
_OUTPUTS = ("metrics.json", "result.json", "checkpoint.pt", "model.pt")


@dataclass(frozen=True)
class RunFolder:
    """The folder of a recipe's run, which need not exist yet."""

    folder: Path
    described_in: ClassVar[str] = "recipe.json"

    @property
    def exists(self) -> bool:
        return (self.folder / self.described_in).exists()

    @cached_property
    def description(self) -> Record:
        """Format, settings, number of processes and data, and any notes beside them."""
        description = self._read_json(self.described_in)
        if not isinstance(description, dict) or not {"format", "settings"} <= description.keys():
            raise ExperimentError(f"{self.folder / self.described_in} does not describe a run.")
        if description["format"] not in range(1, FORMAT + 1):
            raise ExperimentError(f"{self.folder} was written by a newer gen-stiefel. Upgrade it.")
        return description

    @property
    def metrics(self) -> list[Record]:
        """One record for each whole epoch."""
        metrics: list[Record] = self._read_json("metrics.json") or []
        if not metrics and self.is_finished:
            raise ExperimentError(f"{self.folder} has a result, but its metrics.json is missing.")
        return metrics

    @property
    def result(self) -> Record | None:
        """The outcome, once the run has finished or diverged."""
        return self._read_json("result.json") or None

    @property
    def is_finished(self) -> bool:
        return (self.result or {}).get("status") == "finished"

    def outcome(self) -> Record:
        """The result of a run that has ended. Raises `Diverged` if it ended that way."""
        result: Record = self._read_json("result.json")
        if result["status"] == "diverged":
            epoch = result["epoch"]
            kept = f"checkpoint.pt holds epoch {epoch}" if epoch else "it has none"
            raise Diverged(
                f"The run in {self.folder} diverged in epoch {epoch + 1}: {result['reason']}. "
                f"As for its last good state, {kept}. Try lower rates."
            )
        return result

    def check(self, settings: Record) -> None:
        """Refuse a folder that holds anything but a run with these settings."""
        if not self.exists:
            if taken := [name for name in _OUTPUTS if (self.folder / name).exists()]:
                raise ExperimentError(
                    f"{self.folder} already has a {taken[0]}. Choose another --out."
                )
            return
        stored, given = self._stored_settings(), json.loads(_json(settings))
        if (method := stored.get("method")) != given.get("method"):  # its defaults differ too
            raise ExperimentError(
                f"{self.folder} holds another run, of {method}. To go on with it, pass "
                f"--method {method}. For a new run, choose another --out."
            )
        changes = [
            f"{flag(name)} is {stored.get(name)} there, not {value}"
            for name, value in given.items()
            # How the splits were named is no matter: `check_data` compares what they hold.
            if value != stored.get(name) and name not in ("train_split", "test_split")
        ]
        if changes:
            raise ExperimentError(
                f"{self.folder} holds another run: {'; '.join(changes)}. Choose another --out."
            )

    def _stored_settings(self) -> Record:
        return dict(self.description["settings"])

    def has_data(self, data: Record) -> bool:
        """Whether the run was begun on the same examples, splits and classes."""
        stored = self.description["data"]
        return all(stored.get(key) == data.get(key) for key in ("checksums", "classes"))

    def check_data(self, data: Record) -> None:
        if not self.has_data(data):
            raise ExperimentError(
                f"The data have changed since {self.folder} was begun, or their folders have. "
                "For a new run, choose another --out."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock however this process ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise RunInUse(f"Another process is training in {self.folder}.") from None
        with held:
            yield

    def begin(self, description: Record) -> None:
        """Describe a new run, or check that the folder holds this very one."""
        self.check(description["settings"])
        if not self.exists:
            self.write_json(self.described_in, {"format": FORMAT, **description})
        self.check_data(description["data"])
        if (processes := self.description["processes"]) != description["processes"]:
            raise ExperimentError(
                f"{self.folder} was begun with {processes} process(es). Resume it with as many, "
                "because batch statistics depend on the number."
            )

    def checkpoint(self) -> Record | None:
        """The state and metrics from which the run goes on."""
        if not (self.folder / "checkpoint.pt").exists():
            return None
        checkpoint = self.load("checkpoint.pt")
        if checkpoint.keys() != {"state", "metrics"}:
            raise ExperimentError(f"{self.folder / 'checkpoint.pt'} is not a run's checkpoint.")
        self._publish(checkpoint["metrics"])  # a crash may have come just after the checkpoint
        return checkpoint

    def save_epoch(self, state: Record, metrics: list[Record]) -> None:
        """The checkpoint holds the metrics too, so the two can never disagree."""
        self.save("checkpoint.pt", {"state": state, "metrics": metrics})
        self._publish(metrics)

    def _publish(self, metrics: list[Record]) -> None:
        self.write_json("metrics.json", metrics)
        (self.folder / "tensorboard").mkdir(exist_ok=True)
        latest, now = metrics[-1], time.time()
        name = f"tensorboard/events.out.tfevents.{now:.0f}.{latest['epoch']:06d}"
        with self._replacing(name) as file:
            write_events(file, latest, now)

    def save(self, name: str, state: Record) -> None:
        with self._replacing(name) as file:
            torch.save(state, file)

    def load(self, name: str) -> Record:
        path = self.folder / name
        try:
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, and never reads them
                if archive.testzip():
                    raise zipfile.BadZipFile("its checksum is wrong")
            state: Record = torch.load(path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ExperimentError(f"{path} is damaged: {reason(error)}.") from error
        return state

    def weights(self) -> Record:
        """The exported state dict."""
        try:
            return self.load("model.pt")
        except (FileNotFoundError, ExperimentError) as error:
            raise ExperimentError(
                f"The model.pt in {self.folder} is lost or damaged. To export it again, delete "
                "result.json and repeat the training command."
            ) from error

    @contextmanager
    def restoring(self, name: str) -> Iterator[None]:
        """Name a file whose contents turn out not to fit this run's network."""
        try:
            yield
        except (KeyError, ValueError, RuntimeError) as error:
            raise ExperimentError(
                f"Cannot restore {self.folder / name}: {reason(error)}"
            ) from error

    def write_json(self, name: str, value: object) -> None:
        with self._replacing(name) as file:
            file.write(_json(value).encode() + b"\n")

    def _read_json(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise ExperimentError(f"{self.folder / name} is damaged: {error}") from error

    @contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        """Readers see the old file or the whole new one, even after a power cut."""
        partial = self.folder / ".partial"
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            partial.unlink(missing_ok=True)
            # torch.save hides the system's error behind one of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise ExperimentError(f"Cannot write {self.folder / name}: {reason(cause)}.") from error
        partial.replace(self.folder / name)


class Run(RunFolder):
    """The folder of one of the command's runs."""

    described_in = "run.json"

    @property
    def settings(self) -> Settings:
        if self.description["settings"].keys() - {field.name for field in fields(Settings)}:
            raise ExperimentError(f"{self.folder} was written by a newer gen-stiefel. Upgrade it.")
        return Settings(**self.description["settings"])

    @property
    def checksum(self) -> str:
        """A short name for the images, labels and splits that the run had."""
        return f"{zlib.crc32(str(self.description['data']['checksums']).encode()):08x}"

    def _stored_settings(self) -> Record:
        return vars(self.settings)


def _json(value: object) -> str:
    return json.dumps(value, indent=2, default=str)
