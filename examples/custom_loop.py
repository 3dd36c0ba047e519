"""Train an adapter with a custom loop, against the demo model: python examples/custom_loop.py HOST:PORT"""

import sys

import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import salt_client

digits = load_digits()
inverted_images = (255 - digits.images * 15).astype("uint8")  # dark on light, which the model has never seen

with salt_client.connect(sys.argv[1]) as model:
    dataset = TensorDataset(model.preprocess(inverted_images), torch.tensor(digits.target))
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    adapter = salt_client.ResidualAdapter(model.feature_shape, width=32)
    optimizer = torch.optim.Adam(adapter.parameters(), lr=3e-3)
    for epoch in range(1, 4):
        correct_count = 0
        for images, labels in loader:
            logits = model.tail(adapter(model.head(images)))  # the tail is remote, and autograd passes through it
            optimizer.zero_grad()
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            correct_count += (logits.argmax(1) == labels).sum().item()
        print(f"epoch {epoch}: training accuracy {correct_count / len(dataset):.3f}")
