"""A small image-and-text transformer, with its dataset and loss, in plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, PADDING = 12, -100  # cross_entropy ignores the label -100.


class Captions(torch.utils.data.Dataset):
    """Generated pairs of an image and a caption.

    A caption counts upwards from a random first token, which the image encodes. Every second sample has no
    image.
    """

    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.first = torch.randint(VOCABULARY, (count,), generator=generator)
        self.lengths = torch.randint(3, 12, (count,), generator=generator)

    def __len__(self):
        return len(self.first)

    def sizes(self):
        """Returns the number of tokens in each sample, which is used to size, weight and balance batches."""
        return self.lengths

    def __getitem__(self, index):
        caption = (self.first[index] + torch.arange(self.lengths[index])) % VOCABULARY
        image = functional.one_hot(self.first[index], 16).view(1, 4, 4).float() if index % 2 else None
        return image, caption


def collate(samples):
    """Returns the model's inputs and the padded captions. `shown` lists the samples that have an image."""
    captions = pad_sequence([caption for _, caption in samples], batch_first=True, padding_value=PADDING)
    inputs = {"captions": captions}
    if shown := [index for index, (image, _) in enumerate(samples) if image is not None]:
        inputs |= {
            "images": torch.stack([samples[index][0] for index in shown]),
            "shown": torch.tensor(shown),
        }
    return inputs, captions


def token_loss(logits, captions):
    """Returns each sample's mean cross-entropy, without the padding."""
    losses = functional.cross_entropy(logits.flatten(0, 1), captions.flatten(), reduction="none")
    return losses.view_as(captions).sum(1) / (captions != PADDING).sum(1)


class Experts(nn.ModuleList):
    """A list of experts, which sends each token to the expert that `choices` names.

    `training.expert_parallel` needs this signature. It also needs every expert to be called, even an expert
    that gets no tokens.
    """

    def forward(self, tokens, choices):
        order, counts = choices.argsort(stable=True), functional.one_hot(choices, len(self)).sum(0)
        parts = tokens[order].split(counts.tolist())
        return torch.cat([expert(part) for expert, part in zip(self, parts, strict=True)])[order.argsort()]


class Mixture(nn.Module):
    """A mixture of experts that routes each token to one expert, and also returns a load-balancing loss.

    The loss is computed for each sample, so it does not depend on how a batch is split.
    """

    expert_plan = ("experts",)

    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = Experts(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count))

    def forward(self, x, real):
        chances = self.router(x).softmax(-1) * real[..., None]
        chance, choices = chances.max(-1)
        result = torch.zeros_like(x)
        result[real] = (self.experts(x[real], choices[real]) * chance[real][:, None]).to(x.dtype)
        routes, lengths = functional.one_hot(choices, len(self.experts)) * real[..., None], real.sum(1)
        return result, len(self.experts) * (routes.sum(1) * chances.sum(1)).sum(1) / lengths**2


class Captioner(nn.Module):
    """Predicts a caption token by token, starting from its image.

    It returns the logits and two auxiliary losses: the experts' balance, and the error of a second head that
    predicts one token further ahead.
    """

    pipeline_plan = ("encoder", "attention", "experts", "look_ahead", "head")
    encoder_plan = ("encoder",)

    def __init__(self, width, experts):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Flatten())
        self.projection, self.embedding = nn.Linear(64, width), nn.Embedding(VOCABULARY, width)
        self.attention = nn.MultiheadAttention(width, num_heads=2, bias=False, batch_first=True)
        self.experts = Mixture(width, experts)
        self.head, self.look_ahead = nn.Linear(width, VOCABULARY), nn.Linear(width, VOCABULARY)

    def forward(self, captions, images=None, shown=None):
        earlier = self.embedding(captions[:, :-1].clamp_min(0))
        start = torch.zeros_like(earlier[:, 0])
        if images is not None:
            start = start.index_add(0, shown, self.projection(self.encoder(images)).to(start.dtype))
        x = torch.cat([start[:, None], earlier], 1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        x = x + self.attention(x, x, x, attn_mask=future, need_weights=False)[0]
        mixed, balance = self.experts(x, captions != PADDING)
        x = x + mixed
        look_ahead = token_loss(self.look_ahead(x[:, :-1]), captions[:, 1:])
        return self.head(x), {"balance": balance, "look_ahead": look_ahead}
