import json

import psutil
import pytest

from mhc_training.config.plan import make_plan
from mhc_training.loop import speed
from support.runs import train


def test_the_log_has_the_flops_and_the_memory(tmp_path, capsys):
    before = psutil.Process().memory_info().rss
    run = train(tmp_path, "run", max_steps=2)
    row = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    train(tmp_path, "run", "--dry-run", max_steps=2)
    flops = float(capsys.readouterr().out.partition("about ")[2].split()[0])
    assert row["flops_per_second"] / row["tokens_per_second"] == pytest.approx(flops / (2 * 4 * 16), rel=5e-3)
    assert 0.9 * before < row["peak_memory_bytes"] < psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_a_gpus_peak(gpu, peak):
    assert speed.peak_flops(gpu) == peak


def test_mfu_is_each_gpus_share_of_its_peak(tmp_path, monkeypatch):
    plan = make_plan({"bf16": True}, tmp_path)
    monkeypatch.setattr(type(plan.args), "device", speed.torch.device("cuda"))
    monkeypatch.setattr(type(plan.args), "world_size", 8)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA A100 80GB PCIe")
    monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda device: 5)
    clock = [0]
    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[0])
    # Waiting for the GPU's queued work takes 2 seconds.
    monkeypatch.setattr("torch.cuda.synchronize", lambda: clock.insert(0, clock[0] + 2))
    speedometer = speed.Speedometer(plan)
    speedometer.on_epoch_begin()
    speedometer.on_step_end()
    clock[0] += 50
    speedometer.on_save()
    speedometer.on_step_end()
    reading = speedometer.take_reading()
    assert reading["tokens_per_second"] == 8 * 256 / 2
    assert reading["mfu"] == pytest.approx(reading["flops_per_second"] / (8 * 312e12))
