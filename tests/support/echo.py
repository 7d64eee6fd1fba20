"""A model that writes text, as a user would write their own."""

import torch
from torch import nn

from runner.contracts import Answer


class Echo(nn.Linear):
    """Answers with its prompt. Each later rank would choose other tokens, and stop sooner."""

    def prepare_answer(self, prompt):
        def write(decoding):
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            asked = "".join([*(path.name for path in prompt.images), prompt.system or "", prompt.prompt])
            tokens = []
            while token := decoding.agree(0 if rank else ord(f"{asked}\0"[len(tokens)])):
                tokens.append(token)
            print("noise")
            return Answer("".join(map(chr, tokens)))

        return write
