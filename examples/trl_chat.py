"""Upgrades a chat model and fine-tunes it with TRL: python examples/trl_chat.py MODEL CHATS.jsonl OUTPUT

Each line of CHATS.jsonl is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.
"""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from modeling_mhc import add_hyper_connections

name, chats, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
if not hasattr(model.config, "hc_kind"):  # The output of `mhc upgrade` has its connections already.
    add_hyper_connections(model)
if on_gpu := torch.cuda.is_available():
    model.set_hc_stream_dtype(torch.bfloat16)  # Autocast alone would leave the streams in float32.

# A row for each reply, so that the loss is on those alone. `assistant_only_loss` needs marks that few templates have.
replies = [
    {"prompt": chat[:turn], "completion": [message]}
    for chat in Dataset.from_json(chats)["messages"]
    for turn, message in enumerate(chat)
    if turn and message["role"] == "assistant"
]

settings = SFTConfig(output, num_train_epochs=2, learning_rate=1e-4, bf16=on_gpu, save_strategy="no", report_to="none")
trainer = SFTTrainer(model, args=settings, train_dataset=Dataset.from_list(replies))
trainer.train()
trainer.save_model()
