import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from fsconv.data.dataset import Dataset, Span
from fsconv.data.groups import link, regroup

few = st.integers(0, 12)
spans = st.builds(lambda source, at, size: Span(source, at, at + size), few.map(bool), few, st.integers(1, 3))
samples = st.fixed_dictionaries(
    {"content": st.integers(0, 40), "group": few, "key": few, "site": few, "span": st.none() | spans}
)


def belong_together(one, other, by):
    a, b = one["span"], other["span"]
    overlap = bool(a and b) and a.source == b.source and max(a.start, b.start) < min(a.end, b.end)
    return overlap or any(one[name] == other[name] for name in ("content", "group", "key", by) if name)


@given(st.lists(samples, min_size=1, max_size=8), st.sampled_from([None, "site"]))
def test_groups_are_the_components_of_all_the_links(samples, by):
    data = Dataset()
    for sample in samples:
        data.add(
            np.array(sample["content"]),
            "x",
            name="",
            group=str(sample["group"]),
            columns={"site": str(sample["site"])},
            links=[("a key", sample["key"])],
            span=sample["span"],
        )
    regroup(data.segments, by)
    expected = connected_components(np.array([[belong_together(a, b, by) for a in samples] for b in samples]))
    for (one, first), (other, second) in itertools.combinations(
        zip(data.segments, expected[1], strict=True), 2
    ):
        assert (one.group == other.group) == (first == second)


def test_each_merge_has_its_reason(tmp_path):
    data = Dataset()
    for value, folder in [(1, "a"), (2, "b"), (1, "c"), (3, "c"), (5, "d"), (4, "b")]:
        data.add(np.full(3, value), "x", name="", path=tmp_path / folder / "file")
    link(data.segments[3:5], "likeness")
    assert regroup(data.segments, "folder") == {"--group folder": 2, "identical content": 1, "likeness": 1}
    assert [segment.group[-1] for segment in data.segments] == list("abaaab")
