from hypothesis import given
from hypothesis import strategies as st

from edgenas.data.listing import Listing
from edgenas.data.splits import split_dataset

MIXED_LABELS = 2


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 30)), max_size=40), st.integers(0, 99))
def test_split_dataset_keeps_every_group_in_one_split(clips, seed):
    listing = Listing("/", {})
    for clip, (label, frame_count) in enumerate([(0, 5), (1, 9)] * 3 + clips):
        for frame in range(frame_count):
            class_name = "ab"[frame % 2 if label == MIXED_LABELS else label]
            listing.add_image("train", class_name, f"{clip}/{frame}")
            listing.groups[f"{clip}/{frame}"] = str(clip)
    dataset = split_dataset(listing, seed)
    splits = dataset.splits.values()
    assert sorted(path for split in splits for path in split.paths) == sorted(listing.list_paths())
    groups_by_split = [{listing.groups[path] for path in split.paths} for split in splits]
    assert sum(map(len, groups_by_split)) == len(clips) + 6
    assert all(set(split.labels) == {0, 1} for split in splits)
    assert abs(len(dataset.test.paths) - 0.15 * len(listing.groups)) <= 60
