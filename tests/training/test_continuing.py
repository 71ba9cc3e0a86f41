"""`train --init`: what it takes over, and that it never tests on what the earlier model has learnt."""

from pathlib import Path

import numpy as np
import pytest
from toy_preset import WINDOW, Toy, labels, shown, signal, write_labels  # noqa: F401

from fsconv.data.errors import InputError
from fsconv.training import continuing, train

pytestmark = pytest.mark.usefixtures("labels")
STILL = {"lr": 1e-12, "epochs": 1}  # leaves the first weights


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(out, *filters, **options):
    """The model, and the names of the segments that it was trained on."""
    Toy.seen.clear()
    model = train("labels.csv", "toy", out, *filters, quiet=True, **options)
    return model, set().union(*shown("trained"))


def write_rows(rows):
    Path("labels.csv").write_text("seed,label,group\n" + "".join(f"{s},{x},{g}\n" for s, x, g in rows))


def test_test_groups_may_be_held_out_or_new_but_not_learnt():
    fit("first", "5", test_groups="g0,g1", **STILL)
    write_labels(Path("labels.csv"), groups=11)
    model, learnt = fit("second", init="first", test_groups="g0,g10", **STILL)
    assert learnt == set(map(str, range(3, 30))) and model.training["held_out"]["groups"] == 2
    for init, group in ("first", "g2"), ("second", "g1"), ("second", "g2"):
        with pytest.raises(InputError, match=f"may have learnt from {group};"):
            fit("third", init=init, test_groups=f"g0,{group}", **STILL)


def test_what_was_learnt_is_known_under_another_grouping():
    _, before = fit("first", "5", group="site", **STILL)
    for seed in range(3):
        assert fit("second", init="first", holdout=0.5, seed=seed, **STILL)[1] == before


def test_groups_of_one_name_in_several_folders_stay_held_out():
    write_rows((10 * n + i, x, f"{x}/{n}.wav") for i, x in enumerate(["slow", "fast"]) for n in range(5))
    _, before = fit("first", "5", test_groups="slow/0.wav,fast/1.wav", **STILL)
    assert fit("second", init="first", **STILL)[1] == before


def test_a_class_that_lies_only_in_held_out_groups_is_still_learnt():
    rows = [(10 * n + i, x, f"g{n}") for i, x in enumerate(["slow", "fast"]) for n in range(4)]
    write_rows(rows)
    fit("first", "5", test_groups="g0,g1", **STILL)
    write_rows([*rows, (99, "middle", "g0")])
    model, learnt = fit("second", init="first", **STILL)
    assert "99" in learnt and model.training["held_out"]["groups"] == 1
    write_rows(row for row in rows if row[2] == "g1")
    assert fit("second", init="first", **STILL)[1] == {"10", "11"}


def test_after_too_many_segments_to_record_nothing_is_held_out(monkeypatch):
    monkeypatch.setattr(continuing, "MAX_KEYS", 10)
    fit("first", "5", **STILL)
    assert fit("second", init="first", **STILL)[0].training["held_out"] is None


@pytest.mark.parametrize(
    ("before", "after"), [("softmax", "softmax"), ("logit", "softmax"), ("multilabel", "multilabel")]
)
def test_a_new_class_is_learnt_and_the_earlier_ones_start_as_they_were(before, after):
    write_labels(Path("labels.csv"), ("slow", "middle"))
    first, _ = fit("first", "7", output=before)
    write_labels(Path("labels.csv"))
    begun, _ = fit("second", init="first", output=after, **STILL)
    assert begun.classes == ["middle", "slow", "fast"]
    examples = [signal(["slow"], seed)[:WINDOW] for seed in range(4)]
    scores = begun.scores(examples)[:, :2]
    if after == "softmax":
        scores /= scores.sum(1, keepdims=True)
    np.testing.assert_allclose(scores, first.scores(examples), atol=1e-6)
    trained, _ = fit("second", init="first", output=after, epochs=25, lr=0.05)
    assert trained.training["held_out"]["accuracy"] == 1


def test_another_kind_of_output_is_refused():
    fit("first", "5", **STILL)
    with pytest.raises(InputError, match="has the output softmax, and this data gives multilabel"):
        fit("second", init="first", output="multilabel")


def test_the_penalty_of_the_earlier_filter_goes_on():
    for entry, l1 in ("5", 0), ("5+l1", 0.01):
        fit("first", entry, **STILL)
        assert fit("second", init="first", l1=0.01, **STILL)[0].training["recipe"]["l1"] == l1


@pytest.mark.parametrize("place", [True, False])
def test_both_networks_for_variants_take_a_third_class(place):
    bases = "".join(np.random.default_rng(0).choice(list("ACG"), 300))
    Path("genome.fa").write_text(f">1\n{bases}\n")
    rows = [f"1\t{at}\t.\t{bases[at - 1]}\tT\t.\t.\tLABEL={'abc'[at % 3]}\n" for at in range(40, 260, 7)]
    header = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
    Path("known.vcf").write_text(header + "".join(rows))
    options = {"genome": "genome.fa", "size": 65, "width": 0.05, "place": place, "epochs": 1, "quiet": True}
    train("known.vcf", "gene", "first", "3", classes="a,b", **options)
    with pytest.raises(InputError, match="trained with --classes a,b; give that again, or name c"):
        train("known.vcf", "gene", "second", init="first", **options)
    assert train("known.vcf", "gene", "second", init="first", classes="a,b,c", **options).classes == list(
        "abc"
    )
