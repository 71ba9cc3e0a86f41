import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsconv.fields.dna.bases import cut, encode, one_hot, reverse_complement, window_starts
from fsconv.fields.dna.kmers import kmer_counts, looks_stranded, mirror_words

dna = st.text("ACGTN", max_size=40)


def mirrored(text):
    return text[::-1].translate(str.maketrans("ACGT", "TGCA"))


def test_case_and_every_iupac_letter():
    assert encode("ACGTU acgtu\r\n").tolist() == [0, 1, 2, 3, 3] * 2
    assert encode("RYSWKMBDHVN-.ryswkmbdhvn").tolist() == [-1] * 24


@pytest.mark.parametrize("letter", "EL*1>?é\uff21")
def test_other_characters_are_named(letter):
    with pytest.raises(ValueError, match="not a base") as error:
        encode(f"AC {letter}GT")
    assert repr(letter) in str(error.value)


@given(dna)
def test_reverse_complement_of_codes_and_of_one_hot(text):
    codes = encode(text)
    assert np.array_equal(reverse_complement(codes), encode(mirrored(text)))
    assert np.array_equal(one_hot(codes[None])[:, ::-1, ::-1], one_hot(encode(mirrored(text))[None]))


def test_one_hot_is_standardised_and_an_unknown_base_is_zero():
    hot = one_hot(encode("ACGTN")[None])[0]
    assert hot.dtype == np.float32 and hot[:, :4].argmax(0).tolist() == [0, 1, 2, 3]
    assert (hot[:, :4].mean(), hot[:, :4].var()) == pytest.approx((0, 1), abs=1e-6)
    assert not hot[:, 4].any()


@given(dna, st.integers(-60, 60), st.integers(1, 60))
def test_cut_pads_with_unknown_bases(text, start, size):
    padded = "N" * 120 + text + "N" * 120
    assert np.array_equal(cut(encode(text), start, size), encode(padded[120 + start :][:size]))


@given(st.integers(1, 300), st.integers(1, 70))
def test_the_fewest_windows_cover_every_base(length, size):
    starts = window_starts(length, size)
    assert len(starts) == -(-length // size)
    assert {at for start in starts for at in range(start, start + size)} >= set(range(length))
    assert length < size or (starts[0], starts[-1] + size) == (0, length)


@given(dna, st.integers(1, 4))
def test_kmer_counts(text, k):
    words = ["".join(word) for word in itertools.product("ACGT", repeat=k)]
    expected = [sum(text.startswith(word, at) for at in range(len(text))) for word in words]
    assert kmer_counts(encode(text), k).tolist() == expected
    assert [words[index] for index in mirror_words(k)] == [mirrored(word) for word in words]


def test_a_motif_is_stranded_only_if_it_keeps_to_one_strand():
    rng = np.random.default_rng(0)
    sequences = rng.integers(0, 4, (100, 500)).astype(np.int8)
    sequences[:, 200:208] = encode("TATAAAGG")
    sequences[0] = 0  # one long repeat is no evidence
    assert looks_stranded(sequences)
    assert not looks_stranded(reverse_complement(s) if rng.random() < 0.5 else s for s in sequences)
