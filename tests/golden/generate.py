"""Write the golden files with the code of commit 291e64a. README.md has the command.

This script imports that commit's internals, so leave it out of renames.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import grpc
import numpy as np
import safetensors.numpy
import torch
from PIL import Image
from replay import exchange_datagrams
from salt_client.privacy.entropy import keyed
from salt_common.datagram.slices import slices
from salt_common.generated import tail_pb2 as pb
from salt_common.storage import json_bytes
from salt_common.transport import wire
from salt_common.transport.channel import Drops
from salt_common.transport.codec import BITS, COMPRESSIONS
from salt_server.access.tokens import grant
from salt_server.models.folder import write_model_folder
from salt_server.serving.server import Server
from salt_server.serving.settings import Settings
from salt_server.splitting.hosted import host
from sklearn.datasets import load_digits
from torch.nn import functional as F

import salt_client
from salt_client import EXACT, Channel, Codec
from salt_common.data.preprocessing import Preprocessing
from salt_server.models.architectures import build_network
from salt_server.models.loading import load_model
from salt_server.models.model import Model

# The mean and std map each pixel to a multiple of 1/128. See create_model.
PREPROCESSING = Preprocessing(
    (3, 8, 6), (128 / 255, 64 / 255, 32 / 255), (64 / 255, 128 / 255, 64 / 255), crop=0.875, interpolation="bicubic"
)
MODEL_CLASSES = ("0", "1", "2", "3", "4", "fünf")  # the fingerprint hashes a non-ASCII name in its escaped form
DATA_CLASSES = ("1", "3", "4", "7")  # the model lacks "7", which forces a linear readout
RECIPE = replace(salt_client.DEFAULT, width=8, reduced_precision=False, never_worse=False)
DIGITS = load_digits()


class TrainingInterruptedError(Exception):
    """Stops a run between two checkpoints."""


def render_digit(index, contrast):
    """Return a non-square RGB image. Every eighth is large enough for Pillow to reduce it before resampling."""
    padding = ((0, 0), (2, 2)) if index % 2 else ((2, 2), (0, 0))
    levels = np.pad(DIGITS.images[index] / 16, padding)[..., None] * (1.0, 0.9, 0.8)
    scale = 8 if index % 8 == 0 else 2
    pixels = (0.6 * (1 - contrast) + contrast * levels).repeat(scale, 0).repeat(scale, 1)
    return Image.fromarray(np.rint(255 * pixels).astype(np.uint8))


def write_images(directory):
    """Write low-contrast class directories under data/, and further images under unseen/."""
    for name in DATA_CLASSES:
        indices = np.flatnonzero(DIGITS.target == int(name))
        subsets = {f"data/train/{name}": indices[:18], f"data/val/{name}": indices[18:30], "unseen": indices[30:37]}
        for subdirectory, subset in subsets.items():
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            for index in subset:
                suffix = "jpg" if subdirectory == "unseen" and index % 8 == 0 else "png"
                render_digit(index, contrast=0.15).save(directory / subdirectory / f"{index}.{suffix}")


def create_model():
    """Train a model whose head computes without rounding, so that its features have the same bits on every CPU.

    The inputs and the weights of conv1 are small multiples of a power of two, and bn1 is exactly the identity.
    """
    torch.manual_seed(0)
    network = build_network("small_resnet", len(MODEL_CLASSES))
    network.conv1.weight.data = torch.randint(-4, 5, network.conv1.weight.shape) / 16
    network.bn1.weight.data.fill_(64)
    network.bn1.running_var.fill_(64**2)  # absorbs eps in fp32
    network.bn1.eval()
    indices = np.flatnonzero(DIGITS.target < len(MODEL_CLASSES))
    pixels = np.stack([PREPROCESSING.pixels(render_digit(index, contrast=1.0)) for index in indices])
    inputs = torch.from_numpy(PREPROCESSING.standardise(pixels))
    labels = torch.from_numpy(DIGITS.target[indices])
    optimizer = torch.optim.Adam(list(network.parameters())[3:], 1e-3)  # all but conv1 and bn1
    for _ in range(200):
        batch = torch.randint(len(inputs), (64,))
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[batch]), labels[batch], label_smoothing=0.1).backward()
        optimizer.step()
    for weight in network.parameters():
        weight.data = (weight.data * 64).round() / 64  # few distinct values keep the archive small
    return Model("model", network, PREPROCESSING, MODEL_CLASSES), inputs[:2]


def record_predictions(model, adapter, *, include_jpeg=True):
    """Return predictions that are neither saturated, which would hide a change, nor close to a tie."""
    predictor = salt_client.Predictor(model, adapter)
    predictions = {}
    for path in sorted(Path("images/unseen").glob("*" if include_jpeg else "*.png")):
        prediction = predictor(path)
        if 0.55 < prediction.probability < 0.99:
            predictions[path.name] = {"label": prediction.label, "probability": prediction.probability}
    assert len(predictions) >= 6, predictions
    return predictions


def train_adapter(address, channel, classes=None, **recipe_options):
    with salt_client.connect(address, channel=channel, device="cpu") as model:
        return salt_client.train(model, "images/data", classes=classes, recipe=replace(RECIPE, **recipe_options))


def write_adapters(address, directory):
    lossy_channel = Channel(0.1, packets=True, burst=2.0)
    selection = train_adapter(address, lossy_channel, ["4", "1", "3"], epochs=3).adapter
    assert selection.readout.kind == "selection"
    assert selection.preprocessing != PREPROCESSING
    linear = train_adapter(address, Channel(), epochs=20, form="insertion", body="paper", depth=1).adapter
    assert linear.readout.kind == "linear"
    linear = replace(linear, readout=replace(linear.readout, temperature=1.5))  # differs from the field's default
    # Trained weights would round the features differently on each CPU, and so change the noise.
    private = train_adapter(address, Channel(noise=0.02), label_epsilon=8.0).adapter
    private = replace(private, architecture=None, weights={})
    for name, adapter in {"selection": selection, "linear": linear, "private": private}.items():
        adapter.save(directory / name)
    salt_client.export(selection, directory / "export")

    expected = {}
    with salt_client.connect(address, device="cpu") as model:
        for name in ("selection", "linear", "private", "export"):
            adapter = salt_client.load_adapter(directory / name)
            evaluation = salt_client.evaluate(model, "images/data/train", adapter)
            expected[name] = {
                "predictions": record_predictions(model, adapter, include_jpeg=name != "private"),
                "evaluation": {"accuracy": evaluation.accuracy, "samples": evaluation.samples},
            }
    return expected


def write_checkpoints(address, directory):
    """Write a checkpoint after two of five epochs, its final state, and a private run's before its first epoch."""
    recipe = replace(RECIPE, epochs=5, codecs=EXACT, label_epsilon=3.0)

    def train_until(channel, name, should_stop):
        def report_progress(stage, done, total):
            if should_stop(stage, done / total):
                raise TrainingInterruptedError

        with salt_client.connect(address, channel=channel, device="cpu") as model, suppress(TrainingInterruptedError):
            salt_client.train(model, "images/data", recipe=recipe, seed=7, checkpoint=name, progress=report_progress)

    train_until(Channel(0.1), "run.checkpoint", lambda stage, fraction: stage == "Training" and fraction > 0.4)
    shutil.copy("run.checkpoint", directory / "partial.checkpoint")
    train_until(Channel(0.1), "run.checkpoint", lambda *_: False)
    train_until(Channel(noise=0.02), directory / "private.checkpoint", lambda stage, _: stage == "Fitting the readout")
    with safetensors.safe_open("run.checkpoint", "np") as file:
        metadata = json.loads(file.metadata()["salt"])
    tensors = safetensors.numpy.load_file("run.checkpoint")
    weights = {f"resumed/{name}": array for name, array in tensors.items() if name.startswith("learner/")}
    return {"history": metadata["history"], "samples": metadata["samples"]}, weights


def record_wire_messages(address, credentials, features, description):
    """Return serialized requests and responses, with the decoded tensor of each response."""
    arrays = {}
    fingerprint = description.fingerprint
    tls = grpc.ssl_channel_credentials(credentials.authority.encode())
    channel = grpc.secure_channel(address, tls, [("grpc.ssl_target_name_override", credentials.server_name)])

    def store_bytes(name, content):
        arrays[name] = np.frombuffer(content, np.uint8)

    def record_call(method, case, request):
        response_type = getattr(pb, f"{method}Response")
        call = channel.unary_unary(f"/salt.v1.Tail/{method}", response_deserializer=response_type.FromString)
        response = call(request.SerializeToString(), metadata=[("authorization", f"Bearer {credentials.token}")])
        store_bytes(f"{method}/{case}/request", request.SerializeToString())
        store_bytes(f"{method}/{case}/response", response.SerializeToString())
        if method in ("Forward", "Backward"):
            tensor = response.logits if method == "Forward" else response.gradient
            arrays[f"{method}/{case}/values"] = wire.unpack(tensor, tensor.shape[1:], tensor.shape[0])
        return response

    def record_forward(case, tensor, **options):
        return record_call("Forward", case, pb.ForwardRequest(fingerprint=fingerprint, features=tensor, **options))

    record_call("Describe", "default", pb.DescribeRequest())
    store_bytes("FetchHead/default/request", pb.FetchHeadRequest(fingerprint=fingerprint).SerializeToString())
    for encoding in BITS:
        for compression in COMPRESSIONS:
            codec = Codec(encoding, compression)
            tensor = wire.pack(features[[0, 0, 1]], codec)  # the repeated sample makes every payload compressible
            assert wire.read_codec(tensor.codec) == codec
            record_forward(f"{encoding}-{compression}", tensor)
    drop_patterns = {
        "drops": Drops((0.3,), 2**63 + 1, rescale=False),
        "drops-per-sample": Drops((0.1, 0.6), 2, rescale=True),
        "packets": Drops((0.4,), 3, rescale=True, packets=16),
        "bursts": Drops((0.4,), 4, rescale=True, packets=16, burst=3.0),
    }
    compact = Codec("int8", "zstd", 0.5)
    for case, drops in drop_patterns.items():
        record_forward(case, wire.pack(features, compact, [drops]), repeatable=True)

    tensor = wire.pack(features, compact, [drop_patterns["drops"]])
    logits_gradient = wire.pack(np.eye(2, len(MODEL_CLASSES), dtype=np.float32) - 0.25, Codec("fp16"))
    backward_cases = {
        "labels": {
            "features": tensor,
            "labels": pb.Labels(values=[3, 5]),
            "gradient_codec": wire.write_codec(compact),
            "gradient_drops": wire.write_drops(drop_patterns["bursts"]),
        },
        "ticket": {
            "ticket": record_forward("ticket", tensor, keep_graph=True).ticket,
            "logits_gradient": logits_gradient,
            "gradient_codec": wire.write_codec(Codec("int1")),
        },
    }
    for case, fields in backward_cases.items():
        record_call("Backward", case, pb.BackwardRequest(fingerprint=fingerprint, **fields))
    channel.close()

    store_bytes("datagram/hello", pb.Hello(fingerprint=fingerprint, token=credentials.token).SerializeToString())
    header = pb.Slice(request=9, deadline_microseconds=300_000, rescale=True)
    fragments = list(slices(features[:1].reshape(1, -1), compact, header))
    for index, fragment in enumerate(fragments[1:]):  # the first is lost, so the server must rescale
        store_bytes(f"datagram/slices/{index}", fragment)
    return arrays


def record_datagram_answer(address, credentials, arrays):
    """Return the AnswerPart that the server sends for the recorded slices, and its decoded logits."""
    fragments = [array.tobytes() for name, array in arrays.items() if name.startswith("datagram/slices/")]
    response = exchange_datagrams(address, asdict(credentials), arrays["datagram/hello"].tobytes(), fragments)
    answer = pb.Answer.FromString(pb.AnswerPart.FromString(response).content)
    assert 0.5 < answer.arrived < 1
    logits = wire.unpack(answer.logits, (len(MODEL_CLASSES),), 1)
    return {"datagram/response": np.frombuffer(response, np.uint8), "datagram/values": logits}


def record_noise(address, features):
    """Return the logits of `features` under each defense that draws from the noise key."""
    channels = [{"noise": 0.5}, {"noise": 0.5, "cap": False}, {"noise": 0.25, "binarise": True}, {"random_relu": 0.8}]
    records = []
    for options in channels:
        with salt_client.connect(address, channel=Channel(**options), codecs=EXACT, device="cpu") as model:
            records.append({"channel": options, "logits": model.tail(torch.from_numpy(features)).tolist()})
    return records


def record_prf_vectors():
    key = "golden key"
    inputs = [[0, 1, 2], [0, 1, 3]]
    return [
        {"key": key, "inputs": inputs, "label": label, "outputs": outputs.tolist()}
        for label in ("order", "label 3.0")
        for outputs in [keyed(key.encode())(np.array(inputs, np.uint8), label, 4)]
    ]


def write_golden_files(directory):
    """Write all files to `directory`, using the working directory for intermediate files."""
    os.environ.update(SALT_CACHE="cache", SALT_CONFIG="config")
    write_images(Path("images"))
    source_model, inputs = create_model()
    write_model_folder(Path("model"), source_model, "small_resnet")
    for name in ("images", "model"):
        shutil.make_archive(str(directory / name), "gztar", ".", name)
    credentials = grant(Path("state"), "test-device")
    (directory / "credentials.json").write_bytes(credentials.to_bytes())
    shutil.copytree("state", directory / "state", ignore=shutil.ignore_patterns(".*"))

    full_model = load_model("model")
    served_model = host(full_model, "maxpool", device="cpu", fp32=True)
    with Server(served_model, Settings("127.0.0.1:0", secure=True, state=Path("state"), datagram=True)) as server:
        address = str(server.address)
        credentials_path = salt_client.login(address, directory / "credentials.json")
        with salt_client.connect(address, device="cpu") as model:
            features = model.head(inputs).numpy()
        assert np.array_equal(features * 2048, np.rint(features * 2048)), "the head rounds its features"
        arrays = record_wire_messages(address, credentials, features, served_model.description)
        arrays |= record_datagram_answer(address, credentials, arrays)
        resumed_run, resumed_weights = write_checkpoints(address, directory)
        expected = {
            "adapters": write_adapters(address, directory),
            "resumed_run": resumed_run,
            "fingerprints": {split: full_model.fingerprint(split) for split in ("maxpool", "layer1", "layer2")},
            "logits": full_model.network(inputs).tolist(),
            "noise": record_noise(address, features),
            "prf_vectors": record_prf_vectors(),
            "credentials_path": str(credentials_path.relative_to("config")).replace(str(server.address.port), "{port}"),
        }
    shutil.copy("config/noise.json", directory)
    np.savez_compressed(directory / "arrays.npz", inputs=inputs.numpy(), features=features, **arrays, **resumed_weights)
    (directory / "expected.json").write_bytes(json_bytes(expected))
    checksums = {
        path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }
    (directory / "checksums.json").write_bytes(json_bytes(checksums))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir()  # fails if it exists: golden files are never rewritten
    print(f"Using {Path(salt_client.__file__).parent}")
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        write_golden_files(output_directory)
