import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas import EdgenasError
from edgenas.tasks.captioning.formats import read_entries
from edgenas.tasks.captioning.source import (
    get_default_image_directory,
    list_captions,
    resolve_captions_path,
)

PAIRS = [("a.jpg", "A dog, wet, runs ."), ("a.jpg", '" Stop says a sign'), ("b.jpg", "Two cats")]
EXPECTED_ANNOTATIONS = {
    "images/a.jpg": ["a dog wet runs", "stop says a sign"],
    "images/b.jpg": ["two cats"],
}


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_lines(template, header=""):
    return header + "".join(
        template.format(*pair, index) + "\n" for index, pair in enumerate(PAIRS)
    )


def create_coco_json(pairs=PAIRS):
    ids = {name: 7 * index for index, name in enumerate(dict(pairs))}
    return {
        "images": [{"id": image_id, "file_name": name} for name, image_id in ids.items()],
        "annotations": [{"image_id": ids[name], "caption": text} for name, text in pairs],
    }


def create_karpathy_image(name, split):
    sentences = [{"raw": text} for path, text in PAIRS if path == name]
    return {"filename": name, "filepath": "images", "split": split, "sentences": sentences}


TEXT_BY_FORMAT = {
    "Kaggle's Flickr8k": format_csv([("image", "caption"), *PAIRS]),
    "with commas unquoted": format_lines("{0},{1}", "image,caption\n"),
    "without a header": format_csv(PAIRS),
    "Flickr8k's tokens": format_lines("{0}#{2}\t{1}"),
    "Flickr8k's tokens with spaces": format_lines("{0}#{2}    {1}"),
    "Kaggle's Flickr30k": format_lines("{0}| {2}| {1}", "image_name| comment_number| comment\n"),
    "Flickr30k without a header": format_lines("{0}| {2}| {1}"),
    "semicolons and a BOM": "\ufeff" + format_csv([("Image", "Caption"), *PAIRS], delimiter=";"),
    "captions first": format_csv([("text", "file_name"), *(pair[::-1] for pair in PAIRS)]),
    "without extensions": format_csv(
        [("image_id", "caption"), *((path[0], text) for path, text in PAIRS)]
    ),
    "with a line break": format_csv([(path, text.replace(" ", "\n")) for path, text in PAIRS]),
    "in columns": 'file,text1,text2\na.jpg,a dog wet runs,stop says a sign\nb.jpg,"two cats",',
    "concatenated files": "image,caption\n"
    + format_csv([*PAIRS[:2], ("image", "caption"), PAIRS[2]]),
    "COCO": json.dumps(create_coco_json(), indent=1),
    "Karpathy": json.dumps(
        {
            "images": [
                create_karpathy_image("a.jpg", "restval"),
                create_karpathy_image("b.jpg", "test"),
            ]
        }
    ),
}


@pytest.fixture
def list_caption_text(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / "images" / name).touch()

    def write_and_list(text):
        (tmp_path / "captions.txt").write_text(text, "utf-8")
        return list_captions(resolve_captions_path(tmp_path), str(tmp_path))

    return write_and_list


@pytest.mark.parametrize("format_name", TEXT_BY_FORMAT)
def test_list_captions_gives_same_annotations_for_every_format(list_caption_text, format_name):
    assert list_caption_text(TEXT_BY_FORMAT[format_name]).annotations == EXPECTED_ANNOTATIONS


def test_list_captions_keeps_splits_and_groups(list_caption_text):
    listing = list_caption_text("image,split,group,caption\na.jpg,train,x,one\nb.jpg,Test,y,two")
    assert {name: [*paths.values()] for name, paths in listing.splits.items()} == {
        "train": [["images/a.jpg"]],
        "test": [["images/b.jpg"]],
    }
    assert listing.groups == {"images/a.jpg": "x", "images/b.jpg": "y"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a.jpg,one\n\nc.jpg,two\nc.jpg,three",
            r"1 of its 2 images .* 'c.jpg' \(line 3\).*--images",
        ),
        ("image,caption\na.jpg,one\nb.jpg,\n", r"1 caption\(s\) have no words: 'b.jpg' \(line 3\)"),
        ("a.jpg#0\tone\nb.jpg#0\t .", r"no words: 'b.jpg' \(line 2\)"),
        ("a.jpg#0\tone\nb.jpg#0", r"no words: 'b.jpg' \(line 2\)"),
        (
            json.dumps(create_coco_json([("a.jpg", "one"), ("b.jpg", None)])),
            r"'b.jpg' \(annotation 2\)",
        ),
        (
            json.dumps(create_coco_json() | {"images": []}),
            "annotation 1 has the image_id 0, which is not in",
        ),
        (
            json.dumps(create_coco_json() | {"annotations": [{"image_id": 0}]}),
            "'caption' is missing",
        ),
        (json.dumps(create_coco_json())[:-5], "not valid JSON"),
        ('[{"image_id": 1, "caption": "one"}]', "not COCO's caption JSON"),
        ("image,split,caption\na.jpg,train,one\na.jpg,test,two", "line 2 and line 3 put"),
        ("a.jpg\tone\ttwo", "line 1 has more cells"),
        ("a.jpg,one,train", "caption column is ambiguous"),
        ("caption,image\none, two,a.jpg", "line 2 has more cells"),
        ("image,caption\n", "contains no captions"),
        ("", "no image column"),
    ],
)
def test_invalid_caption_file_raises_specific_error(list_caption_text, text, message):
    with pytest.raises(EdgenasError, match=f"Cannot use .*captions.txt: .*{message}"):
        list_caption_text(text)


def test_default_image_directory_is_parent_of_coco_annotations(tmp_path):
    for path in ("annotations/captions.json", "train2017/a.jpg", "train2017/b.jpg"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(TEXT_BY_FORMAT["COCO"])
    captions = resolve_captions_path(tmp_path / "annotations")
    assert list_captions(captions, get_default_image_directory(captions)).list_paths() == [
        "train2017/a.jpg",
        "train2017/b.jpg",
    ]


@given(st.lists(st.text('ab ,;|"\t\n', min_size=1), min_size=1), st.sampled_from(",;\t|"))
def test_read_entries_round_trips_csv_writer_output(captions, delimiter):
    rows = [(f"{number}.jpg", text) for number, text in enumerate(captions)]
    entries = read_entries(format_csv([("image", "caption"), *rows], delimiter=delimiter))
    assert [(entry.path, entry.caption.split()) for entry in entries] == [
        (path, text.split()) for path, text in rows
    ]
