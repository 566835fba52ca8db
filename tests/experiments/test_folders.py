"""Users' own images, as people really keep them."""

import shutil
import tarfile
import unicodedata
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from gen_stiefel.experiments.data import load_dataset
from gen_stiefel.experiments.data.files import open_files
from gen_stiefel.experiments.data.pixels import decode
from gen_stiefel.experiments.errors import ExperimentError
from tests.experiments.support import BLUE, GREEN, RED, folders, image_bytes, write_tree, write_zip

TRAIN = {"train/red/1.png": RED, "train/blue/1.png": BLUE, "train/blue/2.png": BLUE}


def load(path, size=8, **splits):
    return load_dataset(str(path), Path("unused"), size, **splits)


def sources(split):
    """The places, as `folders` counts them, from which a split's images came."""
    return set(split.images[:, 0, 0, 0].tolist())


def contents(data, split):
    """Each image's class and its colour."""
    colours = map(tuple, split.images[:, 0, 0].tolist())
    return sorted(zip([data.classes[label] for label in split.labels], colours, strict=True))


@pytest.mark.parametrize("packing", [None, "zip", "tar", "gztar", "xztar"])
def test_a_folder_and_its_archives_read_alike(tmp_path, packing, capsys):
    litter = [".DS_Store", "train/red/._1.png", "train/red/Thumbs.db", "train/red/notes.txt"]
    litter += ["__MACOSX/train/red/1.png", "train/.ipynb_checkpoints/1.png", "train/@eaDir/1.jpg"]
    accent = unicodedata.normalize("NFD", "Vert pâle")
    files = {
        "Train/red [b]/A 1.PNG": RED,
        "Train/red [b]/2.png": RED,
        f"Train/{accent}/é.Bmp": image_bytes(GREEN, "BMP"),
        "VAL/vert pâle/1.png": GREEN,
        "preview.png": BLUE,
    }
    source = write_tree(
        tmp_path / "outer" / "my set", files | dict.fromkeys(litter, b"junk")
    ).parent
    data = load(shutil.make_archive(tmp_path / "set", packing, source) if packing else source)
    assert data.classes == ["Vert pâle", "red [b]"]
    assert contents(data, data.train) == [("Vert pâle", GREEN), ("red [b]", RED), ("red [b]", RED)]
    assert contents(data, data.held_out) == [("Vert pâle", GREEN)]
    assert "1 image(s), such as my set/preview.png" in capsys.readouterr().out


def test_the_order_of_storage_does_not_matter(tmp_path):
    files = {f"{kind}/{i}.png": (i, 0, 0) for kind in "ab" for i in range(6)}
    write_tree(tmp_path / "set", files)
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        for name in reversed(files):
            tar.add(tmp_path / "set" / name, name)
    assert load("set").train.images.equal(load("set.tar").train.images)


def test_test_is_preferred_to_val_unless_it_has_no_labels(tmp_path):
    files = TRAIN | {"val/red/1.png": RED}
    labelled = load(write_tree(tmp_path / "a", files | {"test/blue/1.png": BLUE}))
    unlabelled = load(write_tree(tmp_path / "b", files | {"test/1.png": BLUE}))
    assert contents(labelled, labelled.held_out) == [("blue", BLUE)]
    assert contents(unlabelled, unlabelled.held_out) == [("red", RED)]


def test_without_splits_a_fifth_of_each_class_is_held_out(tmp_path):
    files = {f"train/{i}.png": (i, 0, 0) for i in range(10)}  # a class of vehicles
    files |= {f"truck/{i}.png": (i, 1, 0) for i in range(5)}
    data = load(write_tree(tmp_path, files))
    assert [name for name, _ in contents(data, data.held_out)] == ["train", "train", "truck"]
    assert len({*contents(data, data.train), *contents(data, data.held_out)}) == 15
    assert len(data.train) == 12


def splits(train=None, test=None):
    return {"train_split": train, "test_split": test}


@pytest.mark.parametrize(
    ("names", "given", "train", "test"),
    [
        ("x/y/a x/y/b", {}, {0, 1}, None),
        ("x/Training/a x/Training/b x/Testing/a", {}, {0, 1}, {2}),
        ("train/a train/b val/a valid/a", {}, {0, 1}, {2}),
        ("train/a train/b test", {}, {0, 1}, None),
        ("train/a/x train/a/y train/b/x test/a/x", splits("train"), {0, 1, 2}, {3}),
        ("train/a train/b x/a x/b", splits(test="train"), {0, 1}, None),
        ("train/a train/b x/a y/b", splits(test="y"), {0, 1}, {3}),
        ("x/a x/b y/a y/b", splits("y/", "x"), {2, 3}, {0, 1}),
        ("a/day a/night b/day b/night", splits("."), {0, 1, 2, 3}, None),
        ("a b x/a x/b", splits(".", "x"), {0, 1}, {2, 3}),
        ("a/train a/test b/train b/test/deep", splits("*/train", "*/test"), {0, 2}, {1, 3}),
    ],
)
def test_usual_layouts_and_named_splits_are_read(tmp_path, names, given, train, test):
    data = load(folders(tmp_path, names), **given)
    assert (data.classes, sources(data.train)) == (["a", "b"], train)
    assert sources(data.held_out) == test if test else sources(data.held_out) <= train


@pytest.mark.parametrize(
    ("names", "given"),
    [
        ("cat/train cat/test dog/train dog/test", {}),
        ("cat/train cat/test dog/train dog/test", splits("*/train")),
        ("cat/train cat/test dog/train dog/test", splits(".")),
        ("bus/2020 bus/2021 train/2020 train/2021", {}),
        ("bus train/ice train/tgv", {}),
        ("train/a train/b masks/a masks/b", {}),
        ("train/a train/b test/a test/b train_aug/a", {}),
        ("train/a train/b val/a test/unknown", {}),
        ("train/2020/a train/2021/a test/2020/a", {}),
        ("training_data/a training_data/b unlabelled/day1", {}),
        ("a b unlabelled", {}),
        ("a b test", {}),
        ("a b samples/a", {}),
        ("train_images test_images", {}),
        ("trainset testset", {}),
        ("test/a val/a", {}),
        ("x/a x/b y/a y/b", splits("x")),
        ("x/a x/b y/a y/b", splits(test="y")),
    ],
)
def test_anything_else_stops_with_what_was_found_and_the_flags(tmp_path, names, given):
    with pytest.raises(ExperimentError, match="Pass --train-split and --test-split") as stop:
        load(folders(tmp_path, names), **given)
    assert all(f"  {name}/ (5)" in str(stop.value) for name in names.split())


def test_a_stop_shows_the_first_and_last_of_many_folders(tmp_path):
    write_tree(tmp_path, {f"{name}/{i:02}/1.png": b"" for name in "xy" for i in range(50)})
    with pytest.raises(ExperimentError, match=r"x/05/ \(1\)\n  \.\.\. 88 more\n  y/44/"):
        load(tmp_path)


def test_a_split_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(ExperimentError, match="Inside --data, nowhere has no class folders"):
        load(write_tree(tmp_path, TRAIN), test_split="nowhere")


def test_a_class_may_have_train_in_its_name(tmp_path):
    files = {f"{name}/{i}.png": RED for name in ("train_station", "valley") for i in range(5)}
    assert load(write_tree(tmp_path, files)).classes == ["train_station", "valley"]


def test_classes_that_differ_in_case_stay_apart(tmp_path):
    write_tree(tmp_path, {"train/A/1.png": RED, "train/a/1.png": BLUE, "test/A/1.png": RED})
    if len(list((tmp_path / "train").iterdir())) == 1:
        pytest.skip("this file system ignores case")
    data = load(tmp_path)
    assert contents(data, data.held_out) == [("A", RED)]


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write_tree(tmp_path, {"elsewhere/1.png": RED, "set/blue/1.png": BLUE})
    (tmp_path / "set/red").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/blue/up").symlink_to(tmp_path / "set")
    data = load("set")
    assert (data.classes, len(data.train) + len(data.held_out)) == (["blue", "red"], 2)


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("L", (5, 40), 77), "PNG", (77, 77, 77)),
        (Image.new("1", (9, 9), 1), "PNG", (255, 255, 255)),
        (Image.new("RGB", (640, 480), RED).convert("P"), "GIF", RED),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 255)), "PNG", BLUE),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (9, 9), (0, 51)), "PNG", (204, 204, 204)),
        (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "TIFF", RED),
        (np.full((9, 9), 100 * 257, np.uint16), "PNG", (100, 100, 100)),
        (np.full((9, 9), 100 * 257, ">u2"), "TIFF", (100, 100, 100)),
        (np.full((9, 9), 100 * 257, np.uint16), "PPM", (100, 100, 100)),
        (np.full((9, 9), 0.2, np.float32), "TIFF", (51, 51, 51)),
    ],
)
def test_any_size_and_pixel_format_becomes_8_bit_rgb(image, format, colour):
    pixels = decode(image_bytes(image, format), 8)
    np.testing.assert_array_equal(pixels, np.full((8, 8, 3), colour, np.uint8), strict=True)


@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_a_transparent_grey_level_becomes_white(mode):
    file = image_bytes(Image.new(mode, (8, 8), 100), "PNG", transparency=100)
    assert (decode(file, 8) == 255).all()


@pytest.mark.parametrize("side", [16, 1600])
def test_exif_rotation_is_applied(side):
    stored = np.zeros((side, side), np.uint8)
    stored[:, : side // 2] = 255  # orientation 6 turns the left side to the top
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = decode(image_bytes(stored, "JPEG", exif=exif), 8)
    assert pixels[:4].min() > 230
    assert pixels[4:].max() < 25


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TRAIN | {"train/red/bad.jpg": b"not an image"}, "train/red/bad.jpg is corrupt"),
        (TRAIN | {"train/red/cut.png": image_bytes(RED)[:50]}, "train/red/cut.png"),
        (TRAIN | {"test/green/1.png": GREEN, "test/red/1.png": RED}, "'green' has test images but"),
        (TRAIN | {"test/reds/1.png": RED, "test/blues/1.png": BLUE}, "'blues', 'reds' has test"),
        ({"1.png": RED, "2.png": BLUE}, "at least two class folders"),
        ({"notes.txt": b""}, "Found 0 images"),
    ],
)
def test_faults_are_named(tmp_path, files, message):
    with pytest.raises(ExperimentError, match=message):
        load(write_tree(tmp_path, files))


@pytest.mark.parametrize("packing", ["zip", "gztar", "xztar"])
def test_a_truncated_archive_is_named(tmp_path, packing):
    archive = Path(
        shutil.make_archive(tmp_path / "set", packing, write_tree(tmp_path / "x", TRAIN))
    )
    archive.write_bytes(archive.read_bytes()[:200])
    with pytest.raises(ExperimentError, match=f"{archive.name} is not a folder or an intact"):
        load(archive)


@pytest.mark.parametrize(
    "rest", [b"", bytes(512), bytes(20_000), bytes(2**21), b"x" * 2048], ids=len
)
def test_a_tar_that_stops_at_a_header_is_refused(tmp_path, rest):
    archive = Path(shutil.make_archive(tmp_path / "set", "tar", folders(tmp_path / "x", "a b c")))
    with tarfile.open(archive) as tar:
        cut = tar.getmember("./c").offset
    archive.write_bytes(archive.read_bytes()[:cut] + rest)
    with pytest.raises(ExperimentError, match="not a folder or an intact"):
        load(archive)


def test_a_tar_of_any_length_is_taken_whole(tmp_path):
    write_tree(tmp_path / "x", TRAIN)
    for blocks in range(20):  # every amount of padding
        write_tree(tmp_path / "x", {"notes.txt": bytes(512 * blocks)})
        with open_files(Path(shutil.make_archive("set", "tar", "x"))) as files:
            assert sorted(files.images()) == sorted(TRAIN)


@pytest.mark.parametrize("blocks", [1, 128, 2048])
def test_a_tar_of_any_blocking_factor_is_read(tmp_path, monkeypatch, blocks):
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "RECORDSIZE", 512 * blocks)
        archive = Path(shutil.make_archive("set", "tar", write_tree(tmp_path / "x", TRAIN)))
    assert archive.stat().st_size % (512 * blocks) == 0
    assert load(archive).classes == ["blue", "red"]


@pytest.mark.parametrize(
    ("encoding", "form", "name"), [("utf-8", "NFD", "猫"), ("cp437", "NFC", "über")]
)
def test_zips_from_macos_and_windows_keep_their_names(tmp_path, encoding, form, name):
    source = folders(tmp_path / "x", f"café {name}")
    write_zip("set.zip", source, lambda path: unicodedata.normalize(form, path).encode(encoding))
    assert load("set.zip").classes == ["café", name]


def test_every_corrupt_image_is_named(tmp_path):
    corrupt = {f"train/red/bad{i}.png": b"junk" for i in range(5)}
    with pytest.raises(ExperimentError, match="5 image") as stop:
        load(write_tree(tmp_path, TRAIN | corrupt))
    assert all(name in str(stop.value) for name in corrupt)


def test_padding_keeps_the_ends_that_cropping_drops():
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:, :8] = RED
    expected = np.full((8, 8, 3), 255, np.uint8)
    expected[3:5] = wide[::8, ::8]
    np.testing.assert_array_equal(decode(image_bytes(wide), 8, fit="pad"), expected)
    assert not decode(image_bytes(wide), 8).any()
    assert (decode(image_bytes(np.zeros((1, 999), np.uint8)), 8, fit="pad") == 0).sum() == 8 * 3


def test_an_error_without_a_message_still_gets_a_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "open", Mock(side_effect=MemoryError))
    with pytest.raises(ExperimentError, match=r"1\.png cannot be read: memory ran out"):
        load(write_tree(tmp_path, TRAIN))


def test_a_set_too_large_is_refused_before_any_image_is_opened(tmp_path):
    write_tree(tmp_path, {"a/1.png": b"never read", "b/1.png": b"never read"})
    with pytest.raises(ExperimentError, match=r"2 images of 1000000×1000000 .* 12,000\.0 GB"):
        load(tmp_path, size=10**6)
