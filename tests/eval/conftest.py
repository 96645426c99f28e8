import pytest
import torch

from support.benchmark_rows import write_data_dir
from support.runs import byte_tokenizer
from support.small_models import stirred_model


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return write_data_dir(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Two different models, each with a context of 64 bytes."""
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        stirred_model(vocab_size=257, num_hidden_layers=2, max_position_embeddings=64).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    return [str(folder) for folder in folders]
