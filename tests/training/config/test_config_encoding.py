"""A config file and a file of arms are UTF-8, or say what they are by a byte-order mark."""

import pytest

from mhc_training.config.settings import read_settings
from mhc_training.study.arms import read_arms


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_declares_the_encoding(tmp_path, encoding):
    (path := tmp_path / "arms.yaml").write_bytes("\ufeffwide:\r\n  run_name: café\r\n".encode(encoding))
    assert read_arms(path) == {"wide": {"hc_kind": "mhc", "run_name": "café"}}


@pytest.mark.parametrize("read", [read_settings, read_arms])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_stray_byte_is_refused_with_its_line(tmp_path, read, line_end):
    content = f"# Déjà vu{line_end}{line_end}run_name: ".encode() + "café au lait".encode("cp1252")
    (path := tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.yaml, line 3: this is not valid YAML .* Save it as UTF-8"):
        read(path)
