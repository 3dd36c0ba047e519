"""Data sets whose labels are in CSV files."""

import csv
import io
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from salt_common.data.loading import load_dataset
from salt_common.errors import InputError, LimitError, SaltError

LABELS = {"001": "cat", "002": "dog", "003": "cat", "004": "dog", "005": "cat", "006": "dog"}
EXPECTED = [("train", f"{image_id}.jpg", label) for image_id, label in sorted(LABELS.items(), key=lambda item: item[1])]


def write_tree(root, files):
    """Write a dict of text by path. A key with spaces names several images, whose content is their path."""
    for names, text in files.items():
        for name in names.split():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes((text or name).encode())


def list_samples(source, depth=1):
    """Return the split, the end of the path and the class of each image of `source`."""
    dataset = load_dataset(source)
    return [
        (split_name, "/".join(Path(str(image)).parts[-depth:]), dataset.classes[label])
        for split_name in ("train", "validation", "test")
        for image, label in zip(getattr(dataset, split_name).images, getattr(dataset, split_name).labels, strict=True)
    ]


def format_table(header, row_format):
    rows = [
        row_format.format(id=image_id, label=label, cat=int(label == "cat"), dog=int(label == "dog"), row=int(image_id))
        for image_id, label in LABELS.items()
    ]
    return "\n".join([header, *rows]) + "\n"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    write_tree(directory, {f"images/{image_id}.jpg": "" for image_id in LABELS})
    return directory


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("path,label", "images/{id}.jpg,{label}"),
        ("", "{id}.jpg {label}"),
        ("id,breed", "{id},{label}"),
        ("id,label", "{row},{label}"),
        ("\ufeffsep=;\nPets, 2024;;\n;;\nClass;Notes;File Name", "{label};a, b;IMAGES\\{id}.JPG\r\n;;\r"),
        ("photo\tanimal\twidth", "./images/{id}.jpg\t{label}\t{row}"),
        (",image,label,class_name,source", "{dog},/kaggle/input/pets/images/{id}.jpg,{cat},{label},web"),
        ("id,file,label", "00{dog},C:\\Users\\me\\{id}.jpg,{label}"),
        ("filename, cat, dog, Unlabeled", "{id}.jpg, {cat}, {dog}, 0"),
        ("image_id,dog,cat,checked", "{id},{dog}.0,{cat}.0,1"),
        ("filename,width,class,xmin", "{id}.jpg,64,{label},1\n{id}.jpg,64,{label},2"),
    ],
)
def test_table_forms_load_identically(root, header, row_format):
    write_tree(root, {"labels.csv": format_table(header, row_format)})
    assert list_samples(root / "labels.csv") == list_samples(root) == EXPECTED
    assert load_dataset(root).warnings == ()


@settings(max_examples=40)
@given(
    delimiter=st.sampled_from(",;\t|"),
    columns=st.permutations(range(4)),
    image_ids=st.permutations(list(LABELS)),
    notes=st.text('ab ,;\t|"\né', max_size=8),
    title=st.sampled_from([[], ["Labels"], ["Exported", "2024-01-02"]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    change_case=st.sampled_from([str, str.upper, str.title]),
)
def test_spreadsheet_export_loads_identically(root, delimiter, columns, image_ids, notes, title, quoting, change_case):
    rows = [[change_case(name) for name in ("image", "label", "notes", "row")]]
    rows += [[change_case(f"{image_id}.jpg"), LABELS[image_id], notes, row] for row, image_id in enumerate(image_ids)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([title, *([r[c] for c in columns] for r in rows)])
    write_tree(root, {"labels.csv": text.getvalue()})
    assert list_samples(root / "labels.csv") == EXPECTED


CELLS = ["001.jpg", "002", "images/", "../", "cat", "label", "split", "id", "test", "0", "1", "sep=", *',,,;\n\n" \0']


@given(st.lists(st.sampled_from(CELLS), max_size=24))
def test_arbitrary_text_loads_existing_images_or_raises_a_short_error(root, tokens):
    (root / "labels.csv").write_text("".join(tokens))
    try:
        assert {name for _, name, _ in list_samples(root / "labels.csv")} <= {"001.jpg", "002.jpg", "labels.csv"}
    except SaltError as error:
        assert "labels.csv" in str(error)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(
            {
                "x/train/1.jpg x/train/2.jpg x/valid/1.jpg x/test/1.jpg": "",
                "x/train/_classes.csv": "filename,a,b\n1.jpg,1,0\n2.jpg,0,1",
                "x/valid/_classes.csv": "filename,b,a\n1.jpg,1,0",
                "x/test/_classes.csv": "filename,a,b\n1.jpg,1,0",
            },
            "train train/1.jpg a, train train/2.jpg b, validation valid/1.jpg b, test test/1.jpg a",
            id="roboflow",
        ),
        pytest.param(
            {
                "train/1.jpg train/2.jpg test/1.jpg test/2.jpg": "",
                "trainLabels.csv": "id,sex,label\n1,0,0\n2,1,1",
                "test.csv": "id,sex\n1,0\n2,1",
                "sample_submission.csv": "id,label\n1,0\n2,0",
            },
            "train train/1.jpg 0, train train/2.jpg 1",
            id="kaggle",
        ),
        pytest.param(
            {"images_part_1/x.jpg images_part_2/y.jpg": "", "meta.csv": "image_id,dx,age\nx,b,1\ny,a,1"},
            "train images_part_2/y.jpg a, train images_part_1/x.jpg b",
            id="shards",
        ),
        pytest.param(
            {
                "images/1.jpg images/2.jpg images/3.jpg masks/1.png": "",
                "meta/all.csv": "id,label,set\n1,a,TRAIN\n2,a,dev\n3,b,Testing",
            },
            "train images/1.jpg a, validation images/2.jpg a, test images/3.jpg b",
            id="split column",
        ),
        pytest.param(
            {"x/1.jpg x/2.jpg": "", "x/a.csv": "path,label,is_valid\n1.jpg,train,False\n2.jpg,bus,True"},
            "train x/1.jpg train, validation x/2.jpg bus",
            id="flag column",
        ),
        pytest.param(
            {"x/1.jpg x/2.jpg": "", "x/a.csv": "path,label,test\n1.jpg,bus,0\n2.jpg,bus,1"},
            "train x/1.jpg bus, test x/2.jpg bus",
            id="flag column named as a split",
        ),
        pytest.param(
            {"train/1.jpg test/1.jpg": "", "a.csv": "path,label\ntrain/1.jpg,a\ntest/1.jpg,a"},
            "train train/1.jpg a, test test/1.jpg a",
            id="splits in paths",
        ),
    ],
)
def test_download_loads_alike_from_disk_and_from_zip(tmp_path, files, expected):
    write_tree(tmp_path / "data", files)
    for source in (tmp_path / "data", shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")):
        assert ", ".join(map(" ".join, list_samples(source, depth=2))) == expected


def test_table_finds_images_beside_its_directory(tmp_path):
    write_tree(tmp_path, {"images/1.jpg other/1.jpg": "", "annotations/test.csv": "id,label\n1,a"})
    assert list_samples(tmp_path / "annotations/test.csv", depth=2) == [("train", "images/1.jpg", "a")]


def test_table_orders_images_as_class_directories_do(tmp_path):
    names = ["b/2.jpg", "a/x/1.jpg", "b/10.jpg", "a/2.jpg", "A/2.jpg"]
    rows = [f"{Path(name).name},{name[0]}" for name in names]
    write_tree(tmp_path, {" ".join(names): "", "labels.csv": "\n".join(rows)})
    assert list_samples(tmp_path / "labels.csv", depth=2) == list_samples(tmp_path, depth=2)
    assert "To use labels.csv, give it as --data" in load_dataset(tmp_path).warnings[0]


@pytest.mark.parametrize(("header", "classes"), [("file,X,Y", ("X", "Y")), ("file,blurry,label", ("0", "1"))])
def test_binary_column_is_a_class_unless_it_is_named_label(root, header, classes):
    rows = format_table("", "{id}.jpg,{cat},{dog}")
    write_tree(root, {"labels.csv": header + 2 * rows + "001.jpg,0,0"})
    assert load_dataset(root / "labels.csv").classes == classes


def test_row_of_totals_is_skipped_and_reported(root):
    write_tree(root, {"labels.csv": format_table("file,cat,dog", "{id}.jpg,{cat},{dog}") + "Total,3,3"})
    assert list_samples(root / "labels.csv") == EXPECTED
    assert "Total (line 8)" in load_dataset(root / "labels.csv").warnings[0]


def test_skipped_rows_and_merged_labels_are_reported(root):
    write_tree(root, {"labels.csv": "id,label\n009,cat\n001,cat\n002,\n003,Cat\n004,dog\n005,cat"})
    dataset = load_dataset(root / "labels.csv")
    assert dataset.train.labels.tolist() == [0, 0, 0, 1]
    assert [warning.rpartition(": ")[2] for warning in dataset.warnings[:2]] == ["002 (line 4).", "009 (line 2)."]
    assert "'Cat' as 'cat'" in dataset.warnings[2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "file,color,shape\n1.jpg,red,round\n2.jpg,red,flat"}, "columns 'color', 'shape'"),
        ({"a.csv": "file\n1.jpg\n2.jpg"}, "has no label"),
        ({"a.csv": "file,a,b\n1.jpg,1,0\n2.jpg,1,1\n3.jpg,0,1"}, "Line 3 .* classes 'a' and 'b'"),
        ({"a.csv": "file,a,b\n1.jpg,1,0\n2.jpg,0,1\n3.jpg,0,1\n1.jpg,n/a,0"}, "Line 5 .* 'n/a' in the one-hot"),
        ({"a.csv": "file,label,usage\n1.jpg,a,Training\n2.jpg,b,Public"}, "Line 3 .* split 'Public'"),
        ({"a.csv": "file,label,split\n1.jpg,a,train\n2.jpg,b,2"}, "Line 3 .* split '2'"),
        ({"a.csv": "file,label\n1.jpg,a\n2.jpg,b, c"}, "Line 3 .* 3 cells"),
        ({"a.csv": 'file,label\n1.jpg,"a\n2.jpg,b'}, "line 2 .* quotes"),
        ({"a.csv": "file,label\n1.jpg,a\n8.jpg,a\n9.jpg,a"}, r"2 of the 3 images .* 8\.jpg \(line 3\)"),
        ({"a.csv": "file,label\n1.jpg,a", "more/1.jpg": ""}, "Line 2 .* 2 different images"),
        ({"a.csv": "before,after,label\n1.jpg,2.jpg,a"}, "Columns 1 and 2 .* both name images"),
        ({"a.csv": ",file,label\n1,x.jpg,a\n2,y.jpg,b"}, "No row"),
        ({"a.csv": "file,label\ntest/1.jpg,a"}, "No row"),
        ({"a.csv": "f\0i\0l\0e\0"}, "not UTF-8"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected(tmp_path, files, message):
    write_tree(tmp_path, {"images/1.jpg images/2.jpg images/3.jpg": "", **files})
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "a.csv")


def test_directory_with_two_tables_for_one_split_is_rejected(tmp_path):
    write_tree(tmp_path, {"1.jpg": "", "old.csv": "1.jpg,a", "new.csv": "1.jpg,b"})
    with pytest.raises(InputError, match="both label images"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("text", ["\n" * 2_000_001, "a," * 4097, "a," * 4000 + "\na" * 9000], ids=len)
def test_table_over_a_limit_is_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(LimitError, match="exceeds the limit"):
        load_dataset(tmp_path / "a.csv")


def test_image_id_column_takes_precedence_over_a_row_id(tmp_path):
    write_tree(tmp_path, {"1.jpg 2.jpg": "", "labels.csv": "id,photo_id,label\n1,2,cat\n2,1,dog\n"})
    assert list_samples(tmp_path / "labels.csv") == [("train", "2.jpg", "cat"), ("train", "1.jpg", "dog")]


def test_paths_copied_from_windows_explorer_are_unquoted(root):
    write_tree(root, {"copied.csv": format_table("path,label", r'"""C:\Users\me\images\{id}.jpg""",{label}')})
    assert list_samples(root / "copied.csv") == EXPECTED


def test_test_table_with_placeholder_labels_is_skipped(tmp_path):
    tables = {"train.csv": "file,label\n1.jpg,cat\n2.jpg,dog\n", "test.csv": "file,label\n3.jpg,0\n4.jpg,0\n"}
    write_tree(tmp_path, {"1.jpg 2.jpg 3.jpg 4.jpg": "", **tables})
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, len(dataset.test)) == (("cat", "dog"), 0)
    assert "none of its labels" in dataset.warnings[0]


def test_label_with_several_classes_gets_a_warning(tmp_path):
    table = "image,labels\n1.jpg,rust\n2.jpg,scab\n3.jpg,rust scab\n4.jpg,apple scab\n"
    write_tree(tmp_path, {"1.jpg 2.jpg 3.jpg 4.jpg": "", "labels.csv": table})
    assert "list several classes: 'rust scab'." in load_dataset(tmp_path / "labels.csv").warnings[0]
