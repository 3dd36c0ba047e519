"""The TOML file of `serve --config`, and the order in which models are served."""

import pytest

from salt_common.errors import InputError
from salt_common.protocol.model_info import ModelVersion
from salt_server.model_config import ModelOptions, read_model_config
from salt_server.scheduling.fair_queue import FairQueue

ENTRY = '[[models]]\nname = "birds"\nversion = "2"\n'


def test_file_from_windows_is_read_with_paths_relative_to_it(tmp_path):
    (tmp_path / "local").mkdir()
    text = (
        f'{ENTRY}model = "timm/resnet50"\nweights = "v2.safetensors"\nclass-names = "/names.txt"\nfp32 = true\n'
        '[[models]]\nname = "birds"\nversion = 3\nmodel = "local"\nsplit = 4\ndevice = "cuda"\n'
    )
    path = tmp_path / "models.toml"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    first, second = read_model_config(path, ModelOptions(device="cpu")).items()
    assert first[0] == ModelVersion("birds", "2")
    assert (first[1].model, first[1].device, first[1].fp32) == ("timm/resnet50", "cpu", True)
    assert (first[1].weights, str(first[1].class_names)) == (tmp_path / "v2.safetensors", "/names.txt")
    assert second == (ModelVersion("birds", "3"), ModelOptions(str(tmp_path / "local"), "4", device="cuda"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "lists no models"),
        ('[models]\nname = "birds"', r"\[\[models\]\]"),
        (ENTRY[:-4], "not valid TOML"),
        (ENTRY.encode("utf-16"), "Save it as UTF-8"),
        (f"format = 2\n{ENTRY}", "Upgrade SALT"),
        (f'split = "layer1"\n{ENTRY}', "'split' outside"),
        (ENTRY * 2, r"entry 2 \(birds:2\): birds:2 is listed twice"),
        (f'{ENTRY}wieghts = "a"', r"entry 1 \(birds:2\).*'wieghts' is unknown. Use weights\."),
        (f'{ENTRY}listen = "a:1"', "Pass --listen to serve"),
        (f'{ENTRY}fp32 = "false"', "without quotes"),
        (f"{ENTRY}one_bit_gradients = 1", "one_bit_gradients must be true or false"),
        (f"{ENTRY}top_logits = true", "top_logits must be an integer"),
        (f"{ENTRY}logit_step = nan", r"logit_step must be a number in \[0.01"),
        ('[[models]]\nname = "birds"\nversion = 1.10', "version must be one line of text in quotes"),
        ('[[models]]\nname = "a,b"', "name is 'a,b'"),
        ('[[models]]\nsplit = "layer1"', r"\(unnamed\): name is missing"),
    ],
)
def test_invalid_file_gets_a_short_error(tmp_path, content, expected):
    path = tmp_path / "models.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=expected) as raised:
        read_model_config(path, ModelOptions())
    assert str(path) in str(raised.value)
    assert len(str(raised.value).splitlines()) <= 2


def test_entry_overrides_the_default_output_defenses(tmp_path):
    path = tmp_path / "models.toml"
    path.write_text(f"{ENTRY}logit-step = 4\none_bit_gradients = false")
    (options,) = read_model_config(path, ModelOptions(top_logits=3, one_bit_gradients=True)).values()
    assert options == ModelOptions(top_logits=3, logit_step=4)


def test_model_with_few_devices_gets_every_second_turn():
    queue = FairQueue()
    for client_id in "abcdef":
        queue.put(client_id, client_id, "busy", 8)
    for item in ("x1", "x2"):
        queue.put("x", item, "quiet")
    assert queue.get_batch() == ["a", "x1", "b", "x2", "c", "d", "e", "f"]
