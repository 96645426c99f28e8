"""A user's file with all that cutting a class out of it once got wrong."""

KEY = "made-up-key-0123456789"
CODE = f'''
import torch

from modeling_mhc import Connection, register_connection

config = {{"wandb_key": "{KEY}"}}
GAIN = 1.0


@register_connection("mine")
class Mine(Connection):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.keep = torch.nn.Parameter(torch.zeros(config.hidden_size))

    def read(self, state):
        return state[0] + GAIN * abs(self.keep * state[0]), state

    @staticmethod
    def write(carry, output):
        return (carry[0] + output,)


def abs(x):  # Defined further down, and in place of the built-in one.
    return x.tanh()


GAIN = 3.0
'''
WITH_SOURCE = CODE.replace('("mine")', '("mine", include_source=True)')


def write(path, text, *edit):
    """Writes the text with one replacement, if that is given. Returns the path as `--plugin` takes it."""
    assert not edit or edit[0] in text
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.replace(*edit) if edit else text)
    return str(path)


def files_holding(text, folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes())
