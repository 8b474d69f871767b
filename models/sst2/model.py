"""A BERT encoder with a head for two classes. Its names and sizes are all-MiniLM-L6-v2's.

It takes token numbers, padded with zeros.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

WORDS, PLACES, WIDTH, HIDDEN, HEADS, LAYERS, EPSILON = 30522, 512, 384, 1536, 12, 6, 1e-12


class Residual(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH, EPSILON)

    def forward(self, x: Tensor, before: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x) + before)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        projections = {name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")}
        self.attention = nn.ModuleDict(
            {"self": nn.ModuleDict(projections), "output": Residual(WIDTH)}
        )
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(WIDTH, HIDDEN)})
        self.output = Residual(HIDDEN)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for project in self.attention["self"].values()
        )
        shares = (query @ key.mT / (WIDTH // HEADS) ** 0.5 + bias).softmax(-1)
        x = self.attention["output"]((shares @ value).transpose(1, 2).flatten(2), x)
        return self.output(functional.gelu(self.intermediate["dense"](x)), x)


class Embeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(WORDS, WIDTH)
        self.position_embeddings = nn.Embedding(PLACES, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPSILON)

    def forward(self, tokens: Tensor) -> Tensor:
        places = self.position_embeddings.weight[: tokens.shape[1]]
        kind = self.token_type_embeddings.weight[0]
        return self.LayerNorm(self.word_embeddings(tokens) + (places + kind))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(Layer() for _ in range(LAYERS))})
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        present, x = (tokens != 0).to(torch.float32), self.embeddings(tokens)
        for layer in self.encoder["layer"]:
            x = layer(x, (present[:, None, None] - 1) * 1e4)
        mean = (x * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)
        return self.head(mean)


def build() -> nn.Module:
    return Classifier()
