"""Small models with bare parameters, products, depthwise filters and maps over positions."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GINConv, GraphConv, SAGEConv, global_add_pool, global_mean_pool

from tests.kernels.corpus import graphs

W = 96
SEEDED = torch.Generator().manual_seed(0)
ADJACENCY, GRID = torch.rand(4, 4, generator=SEEDED), torch.randn(3, 2, generator=SEEDED)
SIGNS = torch.randn(W, generator=SEEDED).sign() * torch.linspace(0.2, 2, W)
PROJECTION = torch.randn(W, W, generator=SEEDED) / W**0.5
ENCODING = (torch.arange(6)[:, None] * torch.linspace(0, 3, W)).sin()


class Model(nn.Module):
    """`body(model, x)`, with the layers, parameters and buffers that it uses.

    Its output is linear in the layer `head`, and `first` is a layer on the data.
    """

    def __init__(self, body, inputs=2, **parts):
        super().__init__()
        self.body = body
        for name, part in (
            {"first": nn.Linear(inputs, W), "head": nn.Linear(W, 1)} | parts
        ).items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part.clone())

    def forward(self, x):
        return self.body(self, x)


def normal(*shape):
    return lambda count=3: 1.5 * torch.randn(count, *shape).double() + torch.randn(shape)


vectors, sequences, images = normal(2), normal(4, 2), normal(2, 3, 3)


def full(value, *shape):
    return nn.Parameter(torch.full(shape, float(value)))


def drawn(std, *shape):
    return nn.Parameter(std * torch.randn(shape))


def mlp(middle, parts=dict):
    return lambda: Model(lambda m, x: m.head(middle(m, m.first(x))), **parts()), vectors


def over_time(middle, parts=dict):
    """`middle` takes `[samples, 4, W]` and the input, and its second position is read."""
    return lambda: Model(lambda m, x: m.head(middle(m, m.first(x), x)[:, 1]), **parts()), sequences


def convolutional(middle, parts=dict):
    def body(m, x):
        return m.head(middle(m, m.first(x)).mean((2, 3)))

    return lambda: Model(body, first=nn.Conv2d(2, W, 2, padding=1), **parts()), images


def on_graphs(first, second, pool=global_mean_pool):
    def body(m, data):
        h = m.second(8 * m.first(data.x, data.edge_index).relu(), data.edge_index)
        return m.head(pool(h.tanh(), data.batch))

    def inputs(count=3):
        return graphs(count).apply(lambda x: x.double(), "x")

    return lambda: Model(body, first=first(), second=second()), inputs


def linears(*names, outputs=W):
    return lambda: {name: nn.Linear(W, outputs) for name in names}


def depthwise(outputs=W, groups=W):
    return nn.Conv2d(W, outputs, 3, padding=1, groups=groups)


def halves(m, h):
    value, gate = m.both(h.relu()).chunk(2, dim=-1)
    return value * F.gelu(gate)


def excited(m, h):
    h = h.relu()
    return m.mix(h) * torch.sigmoid(5 * m.gate(h.mean((2, 3))))[:, :, None, None]


def with_token(m, h, x):
    h = torch.cat([m.token.expand(h.shape[0], -1, -1), h], dim=1) + m.places
    return h.relu().cumsum(1)


def low_pass(m, h, x):
    spectrum = torch.fft.rfft(h.relu(), dim=1)
    return torch.fft.irfft(spectrum[:, :2] * m.filter, n=h.size(1), dim=1)


def sorted_by_data(m, h, x):
    order = x[..., :1].argsort(1).expand(-1, -1, W)
    return h.relu().gather(1, order)


def neighbours(m, h, x):
    index = torch.cdist(x, x).argsort(-1)[..., :2]
    return h[torch.arange(x.size(0))[:, None, None], index].relu().mean(2)


def branch_and_trunk(m, x):
    branch, trunk = m.head(m.first(x[:, :2]).tanh()), m.trunk(x[:, 2:]).relu()
    return (branch * trunk).sum(-1, keepdim=True) + m.bias


def on_a_grid(m, x):
    return m.head(m.first(x).tanh()) @ m.trunk(m.grid).tanh().T + m.bias


def operator_network(body, inputs):
    parts = {"grid": GRID}
    return lambda: Model(
        body, head=nn.Linear(W, W), trunk=nn.Linear(2, W), bias=full(0, 1), **parts
    ), inputs


def gin(inputs):
    return GINConv(nn.Sequential(nn.Linear(inputs, W), nn.ReLU(), nn.Linear(W, W)), eps=0.5)


CASES = {
    "BatchNorm in eval mode": convolutional(
        lambda m, h: m.after(m.norm(h).relu()),
        lambda: {"norm": nn.BatchNorm2d(W, eps=1).eval(), "after": nn.BatchNorm2d(W).eval()},
    ),
    "RMSNorm with a gain": mlp(lambda m, h: m.norm(h).tanh(), lambda: {"norm": nn.RMSNorm(W)}),
    "a sine after a large uniform bias": mlp(
        lambda m, h: (16 * m.a(h.relu() / 16)).sin(), linears("a")
    ),
    "depthwise": convolutional(lambda m, h: m.each(h.relu()), lambda: {"each": depthwise()}),
    "groups of two, then a norm": convolutional(
        lambda m, h: m.norm(m.each(h.relu())),
        lambda: {"each": depthwise(groups=W // 2), "norm": nn.GroupNorm(1, W)},
    ),
    "a gated unit": mlp(lambda m, h: m.a(h := h.relu()) * F.gelu(m.b(h)), linears("a", "b")),
    "a gate from half of the channels": mlp(halves, linears("both", outputs=2 * W)),
    "GLU": mlp(lambda m, h: F.glu(m.both(4 * h)), linears("both", outputs=2 * W)),
    "a gate on the data": (
        lambda: Model(lambda m, x: m.head(m.first(x) * m.gate(x).relu()), gate=nn.Linear(2, W)),
        vectors,
    ),
    "squeeze and excitation": convolutional(
        excited, lambda: {"mix": nn.Conv2d(W, W, 1), "gate": nn.Linear(W, W)}
    ),
    "branch and trunk": operator_network(branch_and_trunk, normal(4)),
    "a trunk on a fixed grid": operator_network(on_a_grid, vectors),
    "a gain and a bias": mlp(
        lambda m, h: (h * m.gain + m.bias).relu(),
        lambda: {"gain": full(0.7, W), "bias": full(0.3, 1, W)},
    ),
    "a random bias and a random gain": mlp(
        lambda m, h: m.gain * (m.bias + h).relu(),
        lambda: {"gain": drawn(1, W), "bias": drawn(1, W)},
    ),
    "a gain of zero on a branch": mlp(
        lambda m, h: (h + m.gain * m.branch(3 * h.relu())).relu(),
        lambda: {"gain": full(0, W), "branch": nn.Linear(W, W)},
    ),
    "a bare matrix": mlp(
        lambda m, h: F.linear(h.relu(), m.matrix, m.bias).tanh(),
        lambda: {"matrix": drawn(0.1, W, W), "bias": full(0, W)},
    ),
    "a class token and positions": over_time(
        with_token, lambda: {"token": drawn(1, 1, 1, W), "places": drawn(0.5, 1, 5, W)}
    ),
    "a slice of positions that start at zero": over_time(
        lambda m, h, x: (h + m.places[: x.size(1)]).relu().cumsum(1),
        lambda: {"places": full(0, 6, W)},
    ),
    "an embedding of positions": over_time(
        lambda m, h, x: (h + m.places(torch.arange(x.size(1)))).relu().cumsum(1),
        lambda: {"places": nn.Embedding(6, W)},
    ),
    "a fixed encoding of positions": over_time(
        lambda m, h, x: m.mix(h + m.encoding[: h.size(1)]).relu().cumsum(1),
        lambda: {"encoding": ENCODING, "mix": nn.Linear(W, W)},
    ),
    "fixed factors and a fixed projection": mlp(
        lambda m, h: ((h.relu() * m.signs) @ m.projection).tanh(),
        lambda: {"signs": SIGNS, "projection": nn.Parameter(PROJECTION, requires_grad=False)},
    ),
    "an FFT's real part": over_time(lambda m, h, x: torch.fft.fft(h, dim=1).real.relu()),
    "a filter between two FFTs": over_time(
        low_pass, lambda: {"filter": torch.tensor([[1], [0.5 + 2j]])}
    ),
    "a fixed adjacency matrix": over_time(
        lambda m, h, x: (m.adjacency @ h).relu(), lambda: {"adjacency": ADJACENCY}
    ),
    "each sample's adjacency matrix": over_time(
        lambda m, h, x: torch.einsum("bij,bjc->bic", (x @ x.mT).softmax(-1), h.relu())
    ),
    "a gather by the data": over_time(sorted_by_data),
    "nearest neighbours": over_time(neighbours),
    "SAGEConv with its options": on_graphs(
        lambda: SAGEConv(3, W, aggr="sum", normalize=True), lambda: SAGEConv(W, W, project=True)
    ),
    "GraphConv and GINConv": on_graphs(lambda: GraphConv(3, W), lambda: gin(W), global_add_pool),
}
