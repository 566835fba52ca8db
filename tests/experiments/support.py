"""What the tests of the experiments share."""

import io
import json
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from gen_stiefel.experiments.data import load_dataset
from gen_stiefel.experiments.networks import build_network
from gen_stiefel.experiments.runs import FORMAT
from gen_stiefel.experiments.settings import Runtime, Settings

CPU = Runtime(device="cpu")
FORMATS = [Path(__file__).parent / f"format-{number}" for number in range(1, FORMAT + 1)]
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def tiny(**changes):
    """Settings that train in a fraction of a second."""
    small = {"method": "cayley-sgd", "width": 4, "epochs": 2, "train_size": 64, "batch_size": 16}
    return Settings(**(small | changes))


def image_bytes(image, format="PNG", **options):
    if isinstance(image, tuple):
        image = Image.new("RGB", (12, 12), image)
    elif isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_tree(root, files):
    """Write bytes, or a plain image of a colour, at each relative path."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else image_bytes(content))
    return root


def folders(root, names):
    """Five images in each folder, whose red value is the folder's place in `names`."""
    files = {f"{name}/{i}.png": (k, i, 0) for k, name in enumerate(names.split()) for i in range(5)}
    return write_tree(root, files)


def write_zip(path, source, encode, marked=False):
    """Zip `source`, with each name as `encode` spells it, and marked as UTF-8 or not."""

    def name_and_flags(entry):
        return encode(entry.filename), 0x800 * marked

    with (
        patch.object(zipfile.ZipInfo, "_encodeFilenameFlags", name_and_flags),
        zipfile.ZipFile(path, "w") as archive,
    ):
        for file in source.rglob("*.png"):
            archive.write(file, file.relative_to(source))
    return path


def read_json(path):
    return json.loads(path.read_text())


def assert_same_run(first, second):
    """Both folders hold the same weights, bit for bit, and the same metrics but for time."""
    weights = [torch.load(folder / "model.pt") for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    ours, theirs = (
        [record | {"seconds": 0} for record in read_json(folder / "metrics.json")]
        for folder in (first, second)
    )
    assert ours == theirs


def score_export(folder):
    """The test loss and error of a digits run's `model.pt`, loaded into the plain network."""
    description = read_json(folder / "run.json")
    model = build_network(Settings(**description["settings"]), 1, 10).eval()
    model.load_state_dict(torch.load(folder / "model.pt"), strict=True)
    test, data = load_dataset("digits", Path()).held_out, description["data"]
    logits = model((test.images.permute(0, 3, 1, 2) / 255 - data["mean"][0]) / data["deviation"][0])
    loss = torch.nn.functional.cross_entropy(logits, test.labels).item()
    return loss, int((logits.argmax(1) != test.labels).sum()) / len(test)
