import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas import EdgenasError
from edgenas.data.groups import find_shared_groups
from edgenas.tasks.classification.label_table import read_rows
from edgenas.tasks.classification.source import list_class_images
from tests.support.datasets import create_empty_files

LABELED_PATHS = [
    (f"images/{name}/{name}{index}.png", name) for name in ("cat", "café") for index in range(3)
]


def format_table(row_template="{path},{label}", header="path,label\n", line_end="\n"):
    def format_row(path, label):
        name, windows_path = path.rpartition("/")[2], path.replace("/", "\\")
        return row_template.format(
            path=path, label=label, name=name, stem=name[:-4], windows=windows_path
        )

    return header + "".join(format_row(path, label) + line_end for path, label in LABELED_PATHS)


@pytest.fixture
def list_table(tmp_path):
    create_empty_files(tmp_path, [path for path, _ in LABELED_PATHS])

    def write_and_list(text):
        (tmp_path / "labels.csv").write_bytes(text.replace("ROOT", str(tmp_path)).encode())
        return list_class_images(str(tmp_path / "labels.csv"))

    return write_and_list


@pytest.mark.parametrize(
    "text",
    [
        format_table(),
        format_table(header=""),
        format_table(header="My photos\n"),
        format_table(header="Bild,Art\n"),
        format_table("{path},train,{label}", "Photos,2026,\npath,split,label\n"),
        format_table(header="file,breed\n"),
        format_table(
            "{path};{label};;",
            "\ufeffsep=;\r\nPhotos, 2026;;;\r\n;;;\r\nFile Name;Class;;\r\n",
            "\r\n;;;\r\n",
        ),
        format_table("{label}\t{path}", "Category\timage_path\n"),
        format_table('"{path}", "{label}" ', '"Image", "Label"\n'),
        format_table("7,{path},{label},blurry", "id,filename,label,notes\n"),
        format_table("7,{path},{label}", ",image,species\n"),
        format_table("{windows},{label}"),
        format_table("C:\\Users\\me\\{windows},{label}"),
        format_table("/gone/{path},{label}"),
        format_table("ROOT/{path},{label}"),
        format_table("./{path},{label}"),
        format_table("{name},{label}"),
        format_table("{stem},{label}", "id,breed\n"),
        format_table("{path},{label},Training", "path,label,Set\n"),
        format_table("train,{path},{label}", ""),
        format_table().replace("png", "PNG").replace("é", "e\u0301"),
        format_table() + format_table(),
    ],
)
def test_table_variants_match_class_directories(list_table, tmp_path, text):
    images_by_class = list_class_images(str(tmp_path / "images")).splits["train"]
    listing = list_table(text)
    expected = {
        name: [f"images/{path}" for path in paths] for name, paths in images_by_class.items()
    }
    assert (listing.splits, listing.warnings) == ({"train": expected}, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no image column"),
        ("path,label\n", "no class to train on"),
        (format_table("{path}", "path\n"), "no image column with a label column"),
        (
            format_table("{path},0,{label}", "path,class_id,class_name\n"),
            "'class_id' or 'class_name'",
        ),
        (format_table("{path},a,{label}", "path,kind,breed\n"), "'kind' or 'breed'"),
        (format_table("{path},0,{label}", ""), "label column is ambiguous"),
        (format_table("{path},{label},tabby"), "line 2 has more cells"),
        (format_table("{path},{label},", "path,label,split\n"), "has the split ''"),
        (format_table() + "images/cat/cat0.png,café\n", "lines 2 and 8 disagree"),
        (format_table().replace("1.png,cat", "1.png,Cat"), "label 'cat', and line 3 'Cat'"),
        (format_table() + "dog/cat0.png,cat\n", "'dog/cat0.png', on line 8"),
    ],
)
def test_invalid_table_raises_specific_error(list_table, text, message):
    with pytest.raises(EdgenasError, match=message):
        list_table(text)


def test_non_breaking_space_in_label_is_normalized(list_table):
    text = format_table().replace(",cat", ",big\u00a0cat", 1).replace(",cat", ",big cat")
    assert len(list_table(text).splits["train"]["big cat"]) == 3


def test_ambiguous_file_name_is_rejected(list_table, tmp_path):
    (tmp_path / "images/cat0.png").touch()
    with pytest.raises(EdgenasError, match=r"'cat0\.png' on line 2 could be"):
        list_table(format_table("{name},{label}"))


def test_table_defines_splits_and_groups_and_skips_unlabeled_rows(list_table):
    text = format_table("{path},{label},train,{label}", "path,label,split,clip\n") + "x.png,,,\n"
    listing = list_table(text.replace("2.png,cat,train", "2.png,cat,Valid"))
    assert listing.splits["val"] == {"cat": ["images/cat/cat2.png"]}
    assert find_shared_groups(listing) == ["cat"]
    assert "1 image(s) without a label" in listing.warnings[0]


@given(st.integers(0, 60), st.integers(0, 9), st.text(',;\t"\n\r\0 a.', max_size=5))
def test_read_rows_parses_or_rejects_corrupt_table(start, length, replacement):
    text = format_table()
    try:
        rows = list(read_rows(text[:start] + replacement + text[start + length :]))
    except EdgenasError as error:
        assert str(error).endswith(".")
    else:
        assert len(rows) <= len(LABELED_PATHS) + 3
