"""The built-in attacks, and the attribute file."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import salt_client
from salt_client.auditing.attacks.base import ATTACKS
from salt_client.auditing.attacks.label_inference import reduce_dimensions, score_clustering
from salt_client.auditing.attacks.unsplit import invert_without_data
from salt_client.auditing.attribute_file import read_attributes
from salt_client.auditing.observations import average_pool
from salt_client.auditing.threat_model import Requirement
from salt_client.data.image_store import ImageStore
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from salt_server.app import Server
from salt_server.config import ServerConfig
from tests.support.commands import run_json, write_images

LABEL_ATTACKS = ("nearest_neighbor", "logits", "gradients", "gradient_direction", "logits_and_gradients")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Class directories of threes and fives, of which the even-numbered are dim, and a CSV of that attribute."""
    root = tmp_path_factory.mktemp("audit")
    digits = load_dataset("digits", ["3", "5"]).train
    for label, name in enumerate("35"):
        images = digits.images[digits.labels == label].copy()
        images[::2] //= 2
        write_images(root / "data" / name, images)
    lines = [f"{name}/{index}.png,{'bright' if index % 2 else 'dim'}" for name in "35" for index in range(40)]
    (root / "light.csv").write_text("\n".join(["image,light", *lines]))
    return root


@pytest.fixture(scope="module")
def undefended_summary(address, directory, fast_recipe):
    with salt_client.connect(address) as model:
        salt_client.train(model, directory / "data", recipe=replace(fast_recipe, epochs=1)).save(
            directory / "undefended"
        )
    options = (
        "--adapter",
        directory / "undefended",
        "--data",
        directory / "data",
        "--attribute",
        directory / "light.csv",
    )
    return run_json("audit", "--server", address, *options, "--steps", 25)


@pytest.mark.filterwarnings("error::FutureWarning")  # a user would see it on stderr
def test_attacks_succeed_without_noise(undefended_summary, directory):
    inversion = undefended_summary["inversion"]
    assert inversion["worst_ssim"] > 0.7 > inversion["floor_ssim"]
    assert undefended_summary["accuracy"] > 0.9
    assert min(undefended_summary["labels"][name]["accuracy"] for name in LABEL_ATTACKS) > 0.85
    assert min(inversion[name]["ssim"] for name in ("fora", "gan", "wire")) > inversion["floor_ssim"] + 0.1
    assert undefended_summary["property"]["accuracy"] > 0.9
    assert undefended_summary["sweep"][0]["ssim"] > undefended_summary["sweep"][-1]["ssim"]
    assert (directory / "undefended" / "audit.html").read_text().count("<img") == 12 * 8
    assert salt_client.load_adapter(directory / "undefended").classes == ("3", "5")


def test_repeated_transmissions_leak_more_and_audit_sends_no_weaker_noise(
    proxy, directory, fast_recipe, undefended_summary, monkeypatch
):
    monkeypatch.setattr("salt_client.auditing.noise_sweep._measure_ssim", lambda *_: 0.0)  # slow, and sends nothing
    for name in ("fora", "gan", "wire", "unsplit"):
        monkeypatch.setattr(ATTACKS[name], "requires", (Requirement.ATTRIBUTE,))  # so that it is skipped
    with salt_client.connect(proxy.address, channel=salt_client.Channel(noise=8.0)) as model:
        adapter = salt_client.train(model, directory / "data", recipe=fast_recipe).adapter
        repeated_adapter = replace(
            adapter, transmission_stats=replace(adapter.transmission_stats, transmission_count=400, label_epsilon=0.0)
        )
        proxy.clear()
        result = salt_client.audit(model, directory / "data", repeated_adapter, steps=25)
    assert result.inversion["knows_adapter"].ssim < undefended_summary["inversion"]["worst_ssim"] - 0.1
    assert result.inversion["averaging"].ssim > result.inversion["knows_adapter"].ssim + 0.1
    assert result.labels["gradients"].accuracy < 0.85
    assert proxy.get_features().std(axis=1).min() > 7
    assert [point.accuracy is None for point in result.sweep] == [True, True, False, False, False]


def test_worst_ssim_includes_the_most_transmitted_images(model, directory, undefended_summary):
    """This adapter outputs zeros, so only the tenth of the images that were also sent without it can leak."""
    adapter = salt_client.load_adapter(directory / "undefended")
    module = salt_client.InsertionAdapter(model.feature_shape, body="paper")
    adapter = replace(
        adapter,
        architecture=module.architecture,
        weights={name: np.zeros_like(array) for name, array in module.get_numpy_state().items()},
        transmission_stats=replace(adapter.transmission_stats, unadapted_fraction=0.1),
    )
    attacks = ["most_transmitted", "subtracting"]
    summary = salt_client.audit(model, directory / "data", adapter, attacks=attacks, steps=25).summary()
    inversion = summary["inversion"]
    most_transmitted_ssim = inversion["most_transmitted"]["ssim"]
    adapted_ssim = inversion["knows_adapter"]["ssim"]
    assert most_transmitted_ssim > adapted_ssim + 0.1
    assert inversion["worst_ssim"] == most_transmitted_ssim
    # The difference of the two transmissions is the clean features, so subtraction recovers those images.
    assert inversion["subtracting"]["ssim"] == pytest.approx(
        0.9 * adapted_ssim + 0.1 * most_transmitted_ssim, abs=0.008
    )


def test_clustering_recovers_classes_without_labels(model):
    """The `directory` fixture is unsuitable: its two brightness levels cluster as well as its two classes."""
    digits = load_dataset("digits", ["3", "5"]).train
    features = model.head(model.preprocess(digits.images)).numpy()
    vectors = reduce_dimensions(average_pool(features.__getitem__, np.arange(len(digits))), 2)
    metrics = score_clustering(vectors, digits.labels)
    assert metrics.accuracy > metrics.chance + 0.2
    shuffled_metrics = score_clustering(vectors, np.random.default_rng(0).permutation(digits.labels))
    assert shuffled_metrics.accuracy < shuffled_metrics.chance + 0.1


def test_unsplit_inverts_a_head_without_training_images():
    images = load_dataset("digits").train.images[:8, None].repeat(3, axis=1).astype(np.float32) / 255

    def run_head(batch):
        return np.concatenate([batch - 0.5, 0.5 - batch], axis=1).clip(min=0)

    reconstructions = invert_without_data(
        run_head(images),
        run_head,
        image_shape=images.shape[1:],
        noise_std=0.0,
        step_count=90,
        device=torch.device("cpu"),
    )
    assert np.square(reconstructions - images).mean() < 0.5 * np.square(0.5 - images).mean()  # the search starts at 0.5


def test_server_that_announces_a_lower_clip_norm_does_not_hide_the_leak(served_model, address, directory, fast_recipe):
    with salt_client.connect(address, channel=salt_client.Channel(noise=0.1)) as model:
        adapter = salt_client.train(model, directory / "data", recipe=fast_recipe).adapter
    understating_model = replace(served_model, description=replace(served_model.description, feature_norm=1e-3))
    with (
        Server(understating_model, ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as model,
    ):
        result = salt_client.audit(model, directory / "data", adapter, attacks=[], steps=25)
    assert result.inversion["knows_adapter"].ssim > result.floor.ssim + 0.1


@pytest.fixture
def parse_attributes(directory, served_model, tmp_path):
    def parse_content(content):
        (tmp_path / "file.csv").write_bytes(content)
        return read_attributes(tmp_path / "file.csv", image_store)

    image_store = ImageStore(load_dataset(directory / "data"), served_model.description.preprocessing)
    yield parse_content
    image_store.close()


def test_attribute_file_names_array_images_by_split_and_index(served_model, tmp_path):
    lines = [f"train picture {index},{'odd' if index % 2 else 'even'}" for index in range(10, 20)]
    (tmp_path / "file.csv").write_text("\n".join(lines))
    with closing(ImageStore(load_dataset("digits"), served_model.description.preprocessing)) as image_store:
        values = read_attributes(tmp_path / "file.csv", image_store)
    assert values == {index: "odd" if index % 2 else "even" for index in range(10, 20)}


def test_attribute_file_accepts_spreadsheet_formatting(parse_attributes, directory):
    text = (directory / "light.csv").read_text()
    spreadsheet_text = text.upper().replace("/", "\\").replace(",", ", ").replace("\n", "\r\n") + "\r\n,\r\n"
    assert parse_attributes(spreadsheet_text.encode("utf-8-sig")) == parse_attributes(text.encode())
    assert parse_attributes(text.replace(",", ";").replace("\n", ";\n").encode()) == parse_attributes(text.encode())
    rows = [line.split(",") for line in text.splitlines()[1:]]
    lines = [f"{index};{value};;{name};{name[0]}" for index, (name, value) in enumerate(rows)]
    reordered_text = "\n".join(["sep=;", "Survey of 2024;;;;", "", "No;Light;Notes;File;Class", *lines])
    assert parse_attributes(reordered_text.encode()) == parse_attributes(text.encode())
    assert np.unique(list(parse_attributes(text.encode()).values()), return_counts=True)[1].tolist() == [40, 40]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"0.png,dim", "matches 2 images"),
        (b"3/0.png,dim\n3/x.png,dim", "matches 0 images"),
        (b"3/0.png,dim,cold\n3/1.png,bright,cold", "any of the columns 2, 3"),
        (b"x.png,dim", "No row"),
        (b"3/0.png,dim\n3/0.png,bright", "second value"),
        (b"3/0.png,dim", "too few"),
        ("3/0.png,dim".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_attribute_file_is_rejected(parse_attributes, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_attributes(content)
