"""DDP, ZeRO and FSDP, in two real processes on gloo over loopback."""

import pytest
import torch

from tests.integration.ranks import OWNED, SHARDED
from tests.support import LEARNABLE, run_on_two_ranks

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks("tests.integration.ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", [*LEARNABLE, "given dense", "given sparse", "muon", "zero"])
def test_ranks_stay_identical_and_right_without_sending_the_overlap(ranks, scenario):
    first, second = (rank[scenario] for rank in ranks)
    torch.testing.assert_close(first["state"], second["state"], atol=0, rtol=0)
    torch.testing.assert_close(first["state"], first["alone"], atol=1e-9, rtol=0)
    assert first["broadcasts"] == 0


def test_zero_refuses_to_learn_an_overlap(ranks):
    for rank in ranks:
        assert "ZeroRedundancyOptimizer cannot learn an overlap" in rank["zero, learning"]


def test_the_first_fsdp_is_refused_by_name(ranks):
    for rank in ranks:
        refusals = {name: "FSDP" in text for name, text in rank.items() if name.startswith("fsdp")}
        assert len(refusals) == 4
        assert all(refusals.values()), refusals


@pytest.mark.parametrize("scenario", SHARDED)
def test_fsdp2_follows_one_process_and_resumes(ranks, scenario):
    for rank in ranks:
        result = rank[f"sharded {scenario}"]
        torch.testing.assert_close(result["state"], result["alone"], atol=1e-9, rtol=0)
        torch.testing.assert_close(result["resumed"], result["state"], atol=0, rtol=0)
        assert result["error"] < 1e-12


def test_what_fsdp2_cannot_do_is_refused(ranks):
    for rank in ranks:
        assert "off its manifold" in rank["sharded, AdamW"]
        assert "off its manifold" in rank["sharded, geoopt"]


@pytest.mark.parametrize("scenario", OWNED)
def test_each_rank_does_its_share_of_one_process_step(ranks, scenario):
    for rank in ranks:
        result = rank[f"owned {scenario}"]
        torch.testing.assert_close(result["state"], result["alone"], atol=1e-9, rtol=0)
        assert 0.4 <= result["share"] <= 0.6


def test_no_step_undoes_a_write_to_a_shard(ranks):
    for rank in ranks:
        for gap, error in rank["written"]:
            assert 0 < gap < 1e-3
            assert error < 1e-12


def test_a_bad_batch_stops_every_rank(ranks):
    assert all("Nothing was changed" in rank["bad batch"] for rank in ranks)


def test_a_zero_shard_without_points_gives_the_plain_rate(ranks):
    assert ranks[0]["plain rates"] == pytest.approx([1e-3] * 6, rel=1e-3)
