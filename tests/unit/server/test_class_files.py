"""Files of class names, and the aliases by which a data set may name a model's classes."""

import pytest

from salt_common.data.class_names import substitute_aliases
from salt_common.errors import InputError
from salt_server.models.class_files import read_class_names
from salt_server.models.imagenet import get_imagenet_classes, infer_wordnet_ids

NAMES = ("ant", "honey bee", "moth")
WORDNET_IDS = ("n00000007", "n00000003", "n00000005")


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(suffix, text):
        (tmp_path / f"names.{suffix}").write_bytes(text.encode())
        return read_class_names(tmp_path / f"names.{suffix}")

    return write_and_read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "\ufeffant \r\nhoney bee\r\n\r\nmoth\r\n"),
        ("txt", "ant, honey bee, moth"),
        ("txt", "0 ant\n1 honey bee\n2 moth"),
        ("txt", "2: moth\n0: ant\n1: honey bee"),
        ("txt", "1. ant\n2. honey bee\n3. moth"),
        ("txt", "moth\t2\nant\t0\nhoney bee\t1"),
        ("txt", "{0: 'ant',\n 1: 'honey bee',\n 2: 'moth'}"),
        ("csv", 'Label\nant\n"honey bee"\nmoth'),
        ("txt", "moth 2\nant 0\nhoney bee 1"),
        ("txt", "moth: 2\nant: 0\nhoney bee: 1"),
        ("txt", '"ant",\n"honey bee",\n"moth"'),
        ("txt", "CLASSES = ('ant', 'honey bee', 'moth')"),
        ("csv", "name,target\nmoth,2\nant,0\nhoney bee,1"),
        ("csv", "code,name\n2,moth\n0,ant\n1,honey bee"),
        ("csv", "2,moth\n0,ant\n1,honey bee"),
        ("csv", "sep=;\nInsects;;\n;;\nName;Count;Class ID\nmoth;9;2\nant;7;0\nhoney bee;8;1"),
        ("csv", "label,species\n0,ant\n1,honey bee\n2,moth"),
        ("json", '["ant", "honey bee", "moth"]'),
        ("json", '{"2": "moth", "0": "ant", "1": "honey bee"}'),
        ("json", '{"moth": 2, "ant": 0, "honey bee": 1}'),
        ("json", '{"model_type": "vit", "id2label": {"0": "ant", "1": "honey bee", "2": "moth"}}'),
        ("json", '[{"id": 2, "name": "moth"}, {"id": 0, "name": "ant"}, {"id": 1, "name": "honey bee"}]'),
        ("yaml", "nc: 3\nnames:\n  0: ant\n  1: honey bee\n  2: moth"),
    ],
)
def test_every_form_gives_the_names_in_the_order_of_the_outputs(suffix, text, read_text):
    assert read_text(suffix, text).names == NAMES


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "n00000007 ant, emmet\nn00000003 honey bee\nn00000005 moth"),
        ("txt", "n00000007 1 ant\nn00000003 2 honey bee\nn00000005 3 moth"),
        ("json", '{"1": ["n00000003", "honey bee"], "0": ["n00000007", "ant"], "2": ["n00000005", "moth"]}'),
        ("json", '{"n00000007": "ant, emmet", "n00000003": "honey bee", "n00000005": "moth"}'),
    ],
)
def test_wordnet_ids_are_separated_from_the_names(suffix, text, read_text):
    classes = read_text(suffix, text)
    assert (classes.names, classes.wordnet_ids) == (NAMES, WORDNET_IDS)


@pytest.mark.parametrize(
    "names",
    [
        ("1 star", "2 star", "3 star"),
        ("1 euro", "2 euros", "5 euros"),
        ("0 to 9", "10 to 19", "20 or more"),
        ("class 0", "class 1"),
        ("0", "1"),
        ("ant, emmet", "bee"),
    ],
)
def test_names_with_numbers_or_commas_stay_whole(names, read_text):
    assert read_text("txt", "\n".join(names)).names == names


def test_format_1_names_are_the_whole_lines(read_text):
    assert read_text("txt", "0 ant\n1 bee").format_1_names == ("0 ant", "1 bee")


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("json", '{"0": "ant", "2": "moth"}', "none with the index 1"),
        ("json", '{"2": "bee", "1": "ant"}', "none with the index 0"),
        ("json", '{"ant": "bee"}', "entry 1 is not one name"),
        ("json", '[{"name": "ant", "id": 0, "count": 4}]', "entry 1 is not one name"),
        ("csv", "ant,small\nbee,large", "several columns"),
        ("txt", "\n", "is empty"),
    ],
)
def test_ambiguous_file_is_refused(suffix, text, message, read_text):
    with pytest.raises(InputError, match=message):
        read_text(suffix, text)


def test_classes_take_the_aliases_that_identify_them():
    classes = ("ant, emmet", "crane", "crane, heron", "moth, miller", "bee, miller")
    wordnet_ids = tuple(f"n0000000{index}" for index in range(5))
    renamed = substitute_aliases(["Emmet", "N00000001", "miller", "moth", "wasp"], classes, wordnet_ids)
    assert renamed == ("Emmet", "N00000001", "crane, heron", "moth", "bee, miller")


def test_wordnet_ids_are_inferred_only_for_the_usual_order():
    names = get_imagenet_classes().names
    assert infer_wordnet_ids(names)[:2] == ("n01440764", "n01443537")
    assert infer_wordnet_ids(sorted(names)) == ()
