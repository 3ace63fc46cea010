"""Fits a delay-discounting policy, and exports it for index.html."""

import argparse
from pathlib import Path

import pyro_dad as dad

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, help="gradient steps; by default, as many as suit the model")
parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="where the files go")
args = parser.parse_args()

policy = dad.fit(dad.models.discounting(), T=20, network=dad.networks.Recurrent(), steps=args.steps, seed=0)
policy.save(args.folder / "policy.safetensors")
policy.export(args.folder / "policy.onnx")
print(f"Wrote policy.onnx and policy.safetensors in {args.folder}")
