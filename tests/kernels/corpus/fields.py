"""Networks of coordinates, and neural operators."""

import math

import torch
from torch import nn
from torch.nn import functional as F

SENSORS = 10


class SineLayer(nn.Module):
    def __init__(self, in_features, out_features, is_first=False, omega_0=30):
        super().__init__()
        self.omega_0 = omega_0
        self.linear = nn.Linear(in_features, out_features)
        bound = 1 / in_features if is_first else math.sqrt(6 / in_features) / omega_0
        with torch.no_grad():
            self.linear.weight.uniform_(-bound, bound)

    def forward(self, input):
        return torch.sin(self.omega_0 * self.linear(input))


class Siren(nn.Module):
    def __init__(self, width, in_features=2, omega_0=30):
        super().__init__()
        final_linear = nn.Linear(width, 1)
        bound = math.sqrt(6 / width) / omega_0
        with torch.no_grad():
            final_linear.weight.uniform_(-bound, bound)
        self.net = nn.Sequential(
            SineLayer(in_features, width, is_first=True, omega_0=omega_0),
            SineLayer(width, width, omega_0=omega_0),
            SineLayer(width, width, omega_0=omega_0),
            final_linear,
        )

    def forward(self, coords):
        return self.net(coords)


class FourierFeatureNetwork(nn.Module):
    """From a pixel's coordinates to its colour."""

    def __init__(self, width, mapping_size=32, scale=1.0):
        super().__init__()
        self.B = nn.Parameter(torch.randn(mapping_size, 2) * scale, requires_grad=False)
        self.mlp = nn.Sequential(
            nn.Linear(2 * mapping_size, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 3),
            nn.Sigmoid(),
        )

    def forward(self, x):
        x_proj = (2 * math.pi * x) @ self.B.T
        return self.mlp(torch.cat([torch.sin(x_proj), torch.cos(x_proj)], dim=-1))


class FNN(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.linears = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        for linear in self.linears:
            nn.init.xavier_normal_(linear.weight)
            nn.init.zeros_(linear.bias)

    def forward(self, x):
        for linear in self.linears[:-1]:
            x = torch.tanh(linear(x))
        return self.linears[-1](x)


class DeepONet(nn.Module):
    """A sample is a function `u` at the sensors, and one point `y` at which the output is asked."""

    def __init__(self, width):
        super().__init__()
        self.branch = FNN([SENSORS, width, width])
        self.trunk = FNN([1, width, width])
        self.b = nn.Parameter(torch.tensor(0.0))

    def forward(self, u, y):
        x = torch.einsum("bi,bi->b", self.branch(u), torch.tanh(self.trunk(y)))
        x = torch.unsqueeze(x, 1)
        x += self.b
        return x


class SpectralConv1d(nn.Module):
    def __init__(self, channels, modes):
        super().__init__()
        self.modes = modes
        self.weights = nn.Parameter(
            torch.rand(channels, channels, modes, dtype=torch.cfloat) / channels**2
        )

    def forward(self, x):
        x_ft = torch.fft.rfft(x)
        out_ft = torch.zeros(*x_ft.shape, device=x.device, dtype=torch.cfloat)
        low = x_ft[:, :, : self.modes]
        out_ft[:, :, : self.modes] = torch.einsum("bix,iox->box", low, self.weights)
        return torch.fft.irfft(out_ft, n=x.size(-1))


class FNO1d(nn.Module):
    """From [samples, points, 1] to the same."""

    def __init__(self, width, modes=3):
        super().__init__()
        self.fc0 = nn.Linear(2, width)
        self.conv0, self.conv1 = SpectralConv1d(width, modes), SpectralConv1d(width, modes)
        self.w0, self.w1 = nn.Conv1d(width, width, 1), nn.Conv1d(width, width, 1)
        self.fc1 = nn.Linear(width, 2 * width)
        self.fc2 = nn.Linear(2 * width, 1)

    def forward(self, x):
        grid = torch.linspace(0, 1, x.shape[1], device=x.device)
        x = torch.cat((x, grid.reshape(1, -1, 1).repeat(x.shape[0], 1, 1)), dim=-1)
        x = self.fc0(x).permute(0, 2, 1)
        x = F.gelu(self.conv0(x) + self.w0(x))
        x = self.conv1(x) + self.w1(x)
        return self.fc2(F.gelu(self.fc1(x.permute(0, 2, 1))))
