"""Measures the figures that the README and the docs give, into benchmarks/headline.json.

A second run keeps the commands that were finished, if the code and the device are the same.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.qualification.with_jax import describe

PATH = Path(__file__).with_suffix(".json")

_INFERENCE = "benchmarks.models --torch --openvino --passes inference --seconds 0.2 --batch"
_TRAINING = "benchmarks.models --torch --passes training --seconds 0.2 --batch 4 --side 128"
_FEW = "--networks mobilenet_v2 resnet_18"

# Each is a table's name, and a command that gives some of its rows.
COMMANDS = [
    ("inference", f"{_INFERENCE} 1 --profile {_FEW} efficientnet_b0 convnext_t resnet_50 unet"),
    ("inference", f"{_INFERENCE} 1 --profile --networks speech densenet_121 detector diffusion"),
    ("inference", f"{_INFERENCE} 1 --profile --networks hybrid whisper_tiny image_to_image agent"),
    ("training", f"{_TRAINING} --profile {_FEW} unet"),
    ("training", f"{_TRAINING} --profile --networks diffusion agent"),
    ("variants", f"{_INFERENCE} 1 {_FEW} --layout channels_first"),
    ("variants", f"{_INFERENCE} 1 {_FEW} --dtype bfloat16"),
    ("variants", f"{_INFERENCE} 1 {_FEW} --dtype int8"),
    ("cores", f"benchmarks.models --passes inference --batch 1 {_FEW} unet --threads 2 4 16"),
    ("layers", "benchmarks mobilenet_v2 convnext_t --torch --xnnpack --no-lax --constant-weights"),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run headline", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="for parts")
    folder = parser.parse_args().output / "headline"
    if not all(map(importlib.util.find_spec, ("torch", "openvino", "ai_edge_litert"))):
        parser.error("it needs: pip install torch ai-edge-litert && pip install --no-deps openvino")
    setup, runs = describe(), []
    for number, (table, command) in enumerate(COMMANDS, 1):
        own, key = folder / str(number), json.dumps([setup, command])
        if not (done := own / "done").exists() or done.read_text() != key:
            print(f"\n[{number}/{len(COMMANDS)}] python -m {command}", flush=True)
            arguments = [sys.executable, "-m", *command.split(), "--output", str(own)]
            if status := subprocess.run(arguments).returncode:
                sys.exit(status)
            done.write_text(key)
        result = own / ("results.json" if table == "layers" else "models.json")
        runs.append({"table": table, "command": command, **json.loads(result.read_text())})
    PATH.write_text(json.dumps({"version": 1, "runs": runs}, indent=1) + "\n")
    print(f"\nWrote {PATH}. Now run: benchmarks/run figures")


if __name__ == "__main__":
    main()
