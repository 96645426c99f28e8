"""Byte tokenizers with the special tokens and chat templates of well-known families."""

import json

import torch
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from support.runs import byte_tokenizer, sentences

_TURNS = "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
CHATML = _TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
WITH_SWITCH = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"  # As Qwen3's.
ALWAYS_THINKING = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"  # As DeepSeek-R1's.
INSTRUCTIONS = (  # As Mistral's.
    "<s>{% for each in messages %}"
    "{{ '[INST]' + each.content + '[/INST]' if each.role == 'user' else each.content + '</s>' }}{% endfor %}"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[gMASK]", "<sop>", "<think>", "</think>"]
VOCABULARY = 257 + len(SPECIAL)


def chat_tokenizer(template=None, opening=(), end="</s>"):
    """It puts the tokens of `opening` before each text. Its BOS token is <s>, whether or not it adds that."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in SPECIAL])
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = "<s>", end, template
    ids = [(each, tokenizer.convert_tokens_to_ids(each)) for each in opening]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(" ".join([*opening, "$A"]), special_tokens=ids)
    return tokenizer


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def bare_ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def some_chats(count, seed=0):
    """They differ in their number of turns, and in the length of their replies."""
    texts = sentences(count, seed)
    return [
        chat(f"Say {seed}", text[: 12 + 7 * number % 30], *["And?", "No"] * (number % 3))
        for number, text in enumerate(texts)
    ]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


@torch.no_grad()
def loss_by_hand(model, chats):
    """ChatML is put together here, piece by piece."""
    tokenizer, losses = chat_tokenizer(), []
    for messages in chats:
        ids, is_scored = [], []
        for each in messages:
            header = bare_ids(tokenizer, f"<|im_start|>{each['role']}\n")
            body = bare_ids(tokenizer, f"{each['content']}<|im_end|>\n")
            ids += header + body
            is_scored += [False] * len(header) + [each["role"] == "assistant"] * len(body)
        ids = torch.tensor(ids)
        by_token = torch.nn.functional.cross_entropy(
            model(input_ids=ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none"
        )
        losses.append(by_token[is_scored[1:]])
    return float(torch.cat(losses).mean())
