"""Small models in the styles of public repositories, none of them written with a twin in mind.

Each is built by a function of a width, in training mode, and has the initialisation of its kind.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch_geometric.data import Batch, Data

from tests.kernels.corpus import convnets, fields, geometric, sequences, tabular
from zoo.data.batches import Inputs


class Entry(NamedTuple):
    build: Callable[[int], nn.Module]
    """From a width, which is a multiple of 16."""
    inputs: Callable[[int], Inputs]
    """From a number of samples. It draws from the global generator."""
    method: str = "monte_carlo"
    """The one that `method="auto"` takes."""


def normal(*shape):
    return lambda count: torch.randn(count, *shape) + torch.randn(shape)


def coordinates(count):
    return 2 * torch.rand(count, 2) - 1


def tokens(count):
    return torch.randint(sequences.VOCABULARY, (count, sequences.LENGTH))


def sensors_and_queries(count):
    return {"u": normal(fields.SENSORS)(count), "y": torch.rand(count, 1)}


def graphs(count):
    def graph(nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        return Data(x=torch.randn(nodes, 3) + 1, edge_index=torch.cat([edges, edges.flip(0)], 1))

    return Batch.from_data_list([graph(3 + index % 3) for index in range(count)])


def rows(count):
    columns = [torch.randint(size, (count,)) for size in tabular.CARDINALITIES]
    return {"x_num": torch.randn(count, tabular.NUMBERS), "x_cat": torch.stack(columns, 1)}


CORPUS = {
    "ResNet": Entry(convnets.ResNet, normal(3, 16, 16)),
    "VGG": Entry(convnets.VGG, normal(3, 8, 8)),
    "MobileNet": Entry(convnets.MobileNet, normal(3, 8, 8)),
    "ConvNeXt": Entry(convnets.ConvNeXt, normal(3, 16, 16), "exact"),
    "MNIST tutorial": Entry(convnets.MnistNet, normal(1, 8, 8)),
    "CIFAR-10 tutorial": Entry(convnets.CifarNet, normal(3, 16, 16)),
    "U-Net": Entry(convnets.UNet, normal(1, 4, 4)),
    "ViT": Entry(sequences.ViT, normal(3, 8, 8)),
    "GPT": Entry(sequences.GPT, tokens),
    "MLP-Mixer": Entry(sequences.Mixer, normal(3, 8, 8)),
    "LSTM": Entry(sequences.LSTMClassifier, tokens),
    "GRU": Entry(sequences.GRUForecaster, normal(sequences.LENGTH, 2)),
    "SIREN": Entry(fields.Siren, coordinates, "exact"),
    "Fourier features": Entry(fields.FourierFeatureNetwork, coordinates, "exact"),
    "DeepONet": Entry(fields.DeepONet, sensors_and_queries, "exact"),
    "FNO": Entry(fields.FNO1d, normal(8, 1)),
    "PointNet": Entry(geometric.PointNet, normal(3, 8)),
    "DGCNN": Entry(geometric.DGCNN, normal(3, 8)),
    "GIN": Entry(geometric.GIN, graphs),
    "GraphSAGE": Entry(geometric.GraphSAGE, graphs, "exact"),
    "GAT": Entry(geometric.GAT, graphs),
    "tabular ResNet": Entry(tabular.TabularResNet, rows),
}
