import math
from functools import partial
from pathlib import Path

import decoder
import language_model as lm
import numpy as np
import pytest
import torch
from corpus import Corpus, Windows
from muon_h import MuonH
from tuning import Choice, best, edges, search

from gen_stiefel.experiments import baseline
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.runs import RunFolder
from gen_stiefel.experiments.settings import Runtime
from tests.experiments.support import assert_same_run, write_tree
from tests.experiments.test_training import sabotage

TINY = {"width": 16, "depth": 1, "head_width": 8, "context": 8, "batch": 8, "scored_bytes": 512}
TASK = lm.Task(**TINY, steps=8, epochs=2, head_lr=0.05)
TEXT, OUT, CPU = Path("text.txt"), Path("runs"), torch.device("cpu")
run = partial(lm.main, task=TASK, text=TEXT, out=OUT, device="cpu")


@pytest.fixture(autouse=True)
def _text(_isolated):
    TEXT.write_text("".join(f"{i} squared is {i * i}.\n" for i in range(500)))


@pytest.mark.parametrize("name", lm.METHODS)
def test_every_method_learns_and_resumes_exactly(name, monkeypatch):
    def interrupt(learner):
        raise KeyboardInterrupt

    studies = [lm.Study(TASK, TEXT, Path(out), Runtime("cpu")) for out in "ab"]
    arguments = name, lm.METHODS[name].start, 1
    assert studies[0].train(*arguments) < 4  # a guess has log 256 = 5.5
    sabotage(monkeypatch, 6, interrupt)
    with pytest.raises(KeyboardInterrupt):
        studies[1].train(*arguments)
    studies[1].train(*arguments)
    assert_same_run(*(study.find(*arguments).folder for study in studies))


def test_tuning_is_equal_and_blind_to_the_test_text_and_its_winners_are_tested(monkeypatch):
    options = {"methods": ("adamw", "muon"), "trials": 3, "seeds": 2}
    with pytest.raises(ExperimentError, match="Complete the tune stage first"):
        run("final", **options)
    run("tune", **options)
    run("final", **options)
    (study,) = OUT.iterdir()
    for name in options["methods"]:
        tuned, final = (
            list(map(RunFolder, study.glob(f"{s}/{name}_*"))) for s in ("tune", "final")
        )
        assert len(tuned) == 3
        assert not any("test_loss" in trial.result for trial in tuned)
        winner = min(tuned, key=lambda trial: trial.result["validation_loss"])
        assert [each.description["settings"] | {"seed": 0} for each in final] == [
            winner.description["settings"]
        ] * 2
        losses = [each.result["test_loss"] for each in final]
        cell = f"{np.mean(losses):.4f} ± {np.std(losses, ddof=1):.4f}"
        assert cell in (study / "final.md").read_text()
    assert "highest momentum" in (study / "tune.md").read_text()
    assert (study / "final.png").exists()
    monkeypatch.delattr(lm.Learner, "step")  # finished runs are not trained again
    run("tune", **options)


def test_diverged_runs_are_counted_and_not_averaged():
    run("final", methods=("adamw",), trials=0, seeds=1, lr=1e30)
    assert "| Trials | Diverged |" in next(OUT.glob("*/final.md")).read_text()


@pytest.mark.parametrize("goal", [Choice(0.01, 0.9), Choice(0.08, 0.95), Choice(0.00125, 0.0)])
def test_the_search_brackets_a_minimum_that_lies_outside_its_start(goal):
    def loss(choice):
        distances = choice.lr / goal.lr, (1 - choice.momentum) / (1 - goal.momentum)
        return math.hypot(*map(math.log, distances)) if choice.lr < 4 * goal.lr else math.inf

    losses = search(loss, Choice(0.01, 0.9), 12)
    assert (len(losses), best(losses), edges(losses)) == (12, goal, [])


def test_a_best_choice_at_an_edge_is_named():
    losses = {Choice(1, 0.9): 2.0, Choice(2, 0.9): 1.0, Choice(2, 0.95): 3.0}
    assert edges(losses) == ["highest lr", "lowest momentum"]


def test_no_held_out_byte_is_trained_on_or_scored_twice():
    TEXT.write_bytes(bytes(range(1, 201)))  # each byte names its place
    corpus, seen = Corpus.read(TEXT, 4, OUT), []
    for split in ("validation", "test"):
        windows = Windows(corpus, split, 4, 50, 50, 1000, CPU)
        seen += [int(label) for _, labels in windows.evaluation() for label in labels]
    inputs, labels = map(torch.cat, zip(*windows.training(0), strict=True))
    assert labels.equal(inputs.flatten() + 1)
    assert set(labels.tolist()) == set(range(2, 181))
    assert seen == [*range(182, 190), *range(192, 200)]


def test_a_folder_gives_its_text_once_and_nothing_else():
    text = TEXT.read_bytes()
    others = {"a.png": (0, 0, 0), ".git/HEAD": b"hidden", "runs/result.json": b"{}", "empty": b""}
    write_tree("folder", {"a.md": text, "deep/copy.md": text} | others)
    found = Corpus.read(Path("folder"), 8, Path("folder/runs"))
    assert found.checksum == Corpus.read(TEXT, 8, OUT).checksum


def test_the_default_text_is_python_source():
    assert b"def __init__(self" in Corpus.read(None, 64, OUT).parts["test"].numpy().tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no bad.txt"),
        (b"", "no text in bad.txt"),
        ("wide".encode("utf-16") * 100, "plain text in UTF-8"),
        (b"x" * 179, "too short: it has 179 bytes of text, and --context 8 needs 180"),
    ],
    ids=["missing", "empty", "utf-16", "short"],
)
def test_bad_text_is_named_before_anything_is_written(content, message):
    if content is not None:
        Path("bad.txt").write_bytes(content)
    with pytest.raises(ExperimentError, match=message):
        run("tune", text=Path("bad.txt"))
    assert not OUT.exists()


def test_the_decoder_is_causal_and_its_two_forms_of_attention_agree(monkeypatch):
    model, text = decoder.Decoder(16, 2, 8, 8), torch.arange(8)[None]
    torch.nn.init.normal_(model.head.weight)
    logits, changed = model(text), model(text.where(text != 5, 99))
    assert [not a.equal(b) for a, b in zip(logits, changed, strict=True)] == [0] * 5 + [1] * 3
    monkeypatch.setattr(decoder, "_SHORT_CONTEXT", 0)
    torch.testing.assert_close(model(text), logits)


def test_muon_h_moves_along_the_polar_factor_by_its_rate_and_keeps_the_norm():
    torch.manual_seed(0)
    start, polar = torch.randn(8, 32), torch.linalg.qr(torch.randn(32, 8)).Q.T
    weight = torch.nn.Parameter(start.clone())
    weight.grad = 3 * polar.contiguous()
    MuonH([weight], 0.1, 0.9).step()
    moved = start - 0.1 * start.norm() * polar / polar.norm()
    torch.testing.assert_close(
        weight.detach(), moved * start.norm() / moved.norm(), atol=0.01, rtol=0
    )
    assert weight.detach().norm() == pytest.approx(start.norm())


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_the_baseline_follows_torchs_muon_where_bfloat16_is_slow(shape, monkeypatch):
    monkeypatch.setattr(baseline, "has_fast_bfloat16", lambda device: False)
    start, gradients = torch.randn(shape), torch.randn(3, *shape)
    moves = []
    for kind in (baseline.Muon, torch.optim.Muon):
        weight = torch.nn.Parameter(start.clone())
        optimizer = kind([weight], lr=0.1, momentum=0.8, weight_decay=0.2)
        for weight.grad in gradients:
            optimizer.step()
        moves.append(weight.detach() - start)
    assert 0 < torch.dist(*moves) < 0.03 * moves[1].norm()


def test_runs_of_one_size_share_their_compiled_network(graphs):
    run("tune", methods=("adamw", "muon"), trials=2, compile=True)
    assert len(graphs) == 1
