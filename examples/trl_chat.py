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
model = add_hyper_connections(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
if on_gpu := torch.cuda.is_available():
    model.set_hc_stream_dtype(torch.bfloat16)  # Autocast alone would leave the streams in float32.

settings = SFTConfig(output, num_train_epochs=2, learning_rate=1e-4, bf16=on_gpu, save_strategy="no", report_to="none")
trainer = SFTTrainer(model, args=settings, train_dataset=Dataset.from_json(chats))
trainer.train()
trainer.save_model()
