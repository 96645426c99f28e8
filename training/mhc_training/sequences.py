"""Packs documents into sequences of one length."""

import itertools

import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase


class PackedSequences(Dataset[dict[str, Tensor]]):
    """The documents end to end, each closed by the end-of-text token. The last, partial sequence is left out."""

    def __init__(self, documents: list[str], tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        encoded = tokenizer(documents, add_special_tokens=False, return_attention_mask=False, verbose=False)
        stream = torch.tensor(list(itertools.chain(*([*ids, tokenizer.eos_token_id] for ids in encoded.input_ids))))
        if len(stream) < length:
            raise ValueError(f"The text has {len(stream)} tokens, fewer than one sequence of {length}.")
        self.tokens = stream[: len(stream) // length * length].view(-1, length)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": self.tokens[index], "labels": self.tokens[index]}


def unigram_loss(train: PackedSequences, held_out: PackedSequences, vocab_size: int) -> float:
    """The held-out loss in nats of the training text's token frequencies, with add-one smoothing."""
    counts = torch.bincount(train.tokens.flatten(), minlength=vocab_size).double() + 1
    predicted = held_out.tokens[:, 1:]  # Those that the model is scored on.
    return float(-(counts / counts.sum()).log()[predicted].mean())
