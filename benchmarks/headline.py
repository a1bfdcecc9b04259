"""Measures the figures that the README and the docs give, into benchmarks/headline.json.

A second run keeps the commands that were finished, if the code and the device are the same.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.qualification.with_jax import describe

PATH = Path(__file__).with_suffix(".json")

_INFERENCE = "benchmarks.models --openvino --passes inference --seconds 0.15 --batch"
_ALONE = f"{_INFERENCE} 1 --compile --profile --networks"
_TRAINING = "benchmarks.models --torch --passes training --seconds 0.15 --batch 8 --side 128"
_FEW = "--networks mobilenet_v2 resnet_18"

# Each is a table's name, and a command that gives some of its rows.
COMMANDS = [
    ("inference", f"{_ALONE} mobilenet_v2 resnet_18 efficientnet_b0 convnext_t resnet_50 unet"),
    ("inference", f"{_ALONE} speech densenet_121 detector diffusion"),
    ("inference", f"{_ALONE} hybrid whisper_tiny image_to_image agent"),
    ("inference", f"{_ALONE} unet_3d simulator"),
    ("training", f"{_TRAINING} --profile {_FEW} unet"),
    ("training", f"{_TRAINING} --profile --networks detector diffusion agent"),
    ("training", f"{_TRAINING} --profile --networks densenet_121 hybrid image_to_image"),
    ("training", f"{_TRAINING} --profile --networks unet_3d simulator"),
    ("variants", f"{_INFERENCE} 8 --torch {_FEW} detector"),
    ("variants", f"{_INFERENCE} 1 --torch {_FEW} --layout channels_first"),
    ("variants", f"{_TRAINING} --networks resnet_18 --layout channels_first"),
    ("variants", f"{_INFERENCE} 8 --torch {_FEW} hybrid --dtype bfloat16"),
    ("variants", f"{_TRAINING} --networks resnet_18 detector --dtype bfloat16"),
    ("variants", f"{_INFERENCE} 8 {_FEW} detector --dtype int8"),
    ("cores", f"benchmarks.models --passes inference --batch 1 {_FEW} unet --threads 2 4 16"),
    ("layers", "benchmarks mobilenet_v2 convnext_t --torch --xnnpack --no-lax --constant-weights"),
    ("sweep", "benchmarks.sweep --seed 5 --count 40"),
    ("signals", "benchmarks.signals"),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run headline", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="for parts")
    path = parser.parse_args().output / "headline.jsonl"
    if not all(map(importlib.util.find_spec, ("torch", "openvino", "ai_edge_litert", "cv2"))):
        peers = "torch ai-edge-litert opencv-python-headless"
        parser.error(f"it needs: pip install {peers} && pip install --no-deps openvino")
    journal = harness.Journal(path, describe())
    for number, (_, command) in enumerate(COMMANDS, 1):
        if any(own["command"] == command for own in journal.records):
            continue
        print(f"\n[{number}/{len(COMMANDS)}] python -m {command}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            arguments = [sys.executable, "-m", *command.split(), "--output", folder]
            if status := subprocess.run(arguments).returncode:
                sys.exit(status)
            (result,) = Path(folder).glob("*.json")
            journal.add(command=command, result=json.loads(result.read_text()))
    results = {own["command"]: own["result"] for own in journal.records}
    runs = [{"table": table, "command": own, **results[own]} for table, own in COMMANDS]
    PATH.write_text(json.dumps({"version": 1, "runs": runs}, indent=1) + "\n")
    print(f"\nWrote {PATH}. Now run: benchmarks/run figures")


if __name__ == "__main__":
    main()
