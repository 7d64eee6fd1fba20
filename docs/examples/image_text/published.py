"""An image captioner that joins a pretrained vision encoder to a pretrained language model."""

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}


class Squares(torch.utils.data.Dataset):
    """Generated images of a coloured square on noise, each with a caption that names the colour."""

    def __init__(self, count, seed, tokenizer):
        self.count, self.seed = count, seed
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = torch.rand(3, 28, 28, generator=torch.Generator().manual_seed(self.seed * 10**6 + index))
        name, colour = list(COLOURS.items())[index % len(COLOURS)]
        image[:, 4:24, 4:24] = torch.tensor(colour)[:, None, None]
        return image, torch.tensor(self.tokenizer(f"A {name} square.").input_ids)


def collate(samples):
    """Stacks the images, and pads the captions with the label -100, which the loss ignores."""
    images, captions = zip(*samples, strict=True)
    return {"images": torch.stack(images), "labels": pad_sequence(captions, True, padding_value=-100)}


class Captioner(nn.Module):
    """Gives the language model the encoded image as its first token, and returns that model's own loss."""

    repeated_blocks = ("encoder.encoder.layer.*", "decoder.transformer.h.*")
    pipeline_plan = ("encoder", "projection", "decoder.transformer.h.*", "decoder.lm_head")
    encoder_plan = ("encoder",)

    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(encoder)
        self.decoder = transformers.AutoModelForCausalLM.from_pretrained(decoder)
        self.projection = nn.Linear(self.encoder.config.hidden_size, self.decoder.config.hidden_size)

    def forward(self, images, labels):
        start = self.projection(self.encoder(images).pooler_output)[:, None]
        tokens = torch.cat([start, self.decoder.get_input_embeddings()(labels.clamp_min(0))], 1)
        labels = nn.functional.pad(labels, (1, 0), value=-100)
        return self.decoder(inputs_embeds=tokens, labels=labels, use_cache=False).loss
