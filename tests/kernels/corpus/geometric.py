"""Networks on point clouds [samples, 3, points], and on graphs as PyG's examples write them."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv, GINConv, SAGEConv, global_add_pool, global_mean_pool


class TNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(3, width, 1)
        self.bn = nn.BatchNorm1d(width)
        self.fc = nn.Linear(width, 9)

    def forward(self, x):
        x = torch.max(F.relu(self.bn(self.conv(x))), 2)[0]
        return self.fc(x).view(-1, 3, 3) + torch.eye(3, device=x.device)


class PointNet(nn.Module):
    def __init__(self, width, k=3):
        super().__init__()
        self.stn = TNet(width)
        self.conv1, self.bn1 = nn.Conv1d(3, width, 1), nn.BatchNorm1d(width)
        self.conv2, self.bn2 = nn.Conv1d(width, 4 * width, 1), nn.BatchNorm1d(4 * width)
        self.fc1, self.bn3 = nn.Linear(4 * width, 2 * width), nn.BatchNorm1d(2 * width)
        self.dropout = nn.Dropout(p=0.3)
        self.fc2 = nn.Linear(2 * width, k)

    def forward(self, x):
        x = torch.bmm(x.transpose(2, 1), self.stn(x)).transpose(2, 1)
        x = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        x = torch.max(x, 2, keepdim=True)[0].flatten(1)
        x = F.relu(self.bn3(self.dropout(self.fc1(x))))
        return F.log_softmax(self.fc2(x), dim=1)


def get_graph_feature(x, k):
    """For each point and each of its nearest neighbours, their difference and the point."""
    batch_size, dims, num_points = x.shape
    x = x.transpose(2, 1).contiguous()
    squares = torch.sum(x**2, dim=2, keepdim=True)
    idx = (2 * x @ x.transpose(2, 1) - squares - squares.transpose(2, 1)).topk(k, dim=-1)[1]
    idx = idx + torch.arange(batch_size, device=x.device).view(-1, 1, 1) * num_points
    feature = x.view(batch_size * num_points, -1)[idx.view(-1), :]
    feature = feature.view(batch_size, num_points, k, dims)
    x = x.view(batch_size, num_points, 1, dims).repeat(1, 1, k, 1)
    return torch.cat((feature - x, x), dim=3).permute(0, 3, 1, 2).contiguous()


class DGCNN(nn.Module):
    def __init__(self, width, k=3, output_channels=3):
        super().__init__()
        self.k = k
        self.conv1, self.conv2 = (
            nn.Sequential(
                nn.Conv2d(2 * inputs, width, 1, bias=False),
                nn.BatchNorm2d(width),
                nn.LeakyReLU(negative_slope=0.2),
            )
            for inputs in (3, width)
        )
        self.linear1 = nn.Linear(4 * width, width)
        self.dp = nn.Dropout(p=0.5)
        self.linear2 = nn.Linear(width, output_channels)

    def forward(self, x):
        x1 = self.conv1(get_graph_feature(x, self.k)).max(dim=-1)[0]
        x2 = self.conv2(get_graph_feature(x1, self.k)).max(dim=-1)[0]
        x = torch.cat((x1, x2), dim=1)
        x = torch.cat((F.adaptive_max_pool1d(x, 1), F.adaptive_avg_pool1d(x, 1)), 1).flatten(1)
        return self.linear2(self.dp(F.leaky_relu(self.linear1(x), negative_slope=0.2)))


class GIN(nn.Module):
    """It classifies graphs."""

    def __init__(self, width, out_channels=3):
        super().__init__()
        self.convs = nn.ModuleList(
            GINConv(
                nn.Sequential(
                    nn.Linear(inputs, width),
                    nn.BatchNorm1d(width),
                    nn.ReLU(),
                    nn.Linear(width, width),
                )
            )
            for inputs in (3, width)
        )
        self.lin = nn.Linear(width, out_channels)

    def forward(self, x, edge_index, batch):
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.lin(F.dropout(global_add_pool(x, batch), p=0.5, training=self.training))


class GraphSAGE(nn.Module):
    """It classifies graphs."""

    def __init__(self, width, out_channels=3):
        super().__init__()
        self.conv1 = SAGEConv(3, width)
        self.conv2 = SAGEConv(width, width)
        self.lin = nn.Linear(width, out_channels)

    def forward(self, x, edge_index, batch):
        x = self.conv1(x, edge_index).relu()
        x = F.dropout(x, p=0.5, training=self.training)
        x = self.conv2(x, edge_index).relu()
        return F.log_softmax(self.lin(global_mean_pool(x, batch)), dim=-1)


class GAT(nn.Module):
    """It classifies nodes."""

    def __init__(self, width, out_channels=3, heads=2):
        super().__init__()
        self.conv1 = GATConv(3, width // heads, heads, dropout=0.6)
        self.conv2 = GATConv(width, out_channels, heads=1, concat=False, dropout=0.6)

    def forward(self, x, edge_index):
        x = F.elu(self.conv1(x, edge_index))
        x = F.dropout(x, p=0.6, training=self.training)
        return self.conv2(x, edge_index)
