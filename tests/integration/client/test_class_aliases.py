"""A data set that names the model's classes by their WordNet ids."""

from dataclasses import replace

import salt_client
from salt_server.app import Server
from salt_server.config import ServerConfig

WORDNET_IDS = tuple(f"n0000000{index}" for index in range(10))


def test_wordnet_ids_give_the_accuracy_of_the_names(served_model, degraded_digits):
    description = replace(served_model.description, wordnet_ids=WORDNET_IDS)
    dataset = replace(degraded_digits, test=degraded_digits.test[:50])
    with (
        Server(replace(served_model, description=description), ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as model,
    ):
        expected = salt_client.evaluate(model, dataset)
        actual = salt_client.evaluate(model, replace(dataset, classes=WORDNET_IDS))
    assert actual.accuracy == expected.accuracy > 0.1
    assert actual.per_class == dict(zip(WORDNET_IDS, expected.per_class.values(), strict=True))
