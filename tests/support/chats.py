"""Byte tokenizers with the special tokens and chat templates of well-known families."""

from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from support.runs import byte_tokenizer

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
