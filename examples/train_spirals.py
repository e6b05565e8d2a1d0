"""Teach a small network to tell three spirals apart, and plot its loss.

Usage: python examples/train_spirals.py [cpu|gpu] [loss.png]
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import ggml_py as gg

parser = argparse.ArgumentParser()
parser.add_argument("device", nargs="?", default="cpu")
parser.add_argument("plot", nargs="?", default="loss.png")
arguments = parser.parse_args()

random = np.random.default_rng(0)
classes, radius = np.arange(192) % 3, np.linspace(0.1, 1, 192)
angle = 4 * radius + 2 * np.pi * classes / 3 + random.normal(0, 0.15, 192)
points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)

ctx = gg.Context()
shapes = [(32, 2), (32,), (3, 32), (3,)]
w1, b1, w2, b2 = parameters = [ctx.tensor(random.normal(0, 0.5, shape), gg.Type.F32) for shape in shapes]
hidden = ctx.relu(ctx.mul_mat(w1, ctx.tensor(points, gg.Type.F32)) + b1)
logits = ctx.mul_mat(w2, hidden) + b2
loss = ctx.cross_entropy_loss(logits, ctx.tensor(np.eye(3)[classes], gg.Type.F32))

backend = gg.Backend(arguments.device)
backend.alloc(ctx)
optimizer = gg.AdamW(loss, parameters, backend, learning_rate=0.05)
losses = [optimizer.step() for _ in range(100)]
accuracy = (backend.evaluate(logits).argmax(axis=1) == classes).mean()
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, accuracy {accuracy:.0%}")

figure = Figure(figsize=(5, 3), layout="constrained")
figure.add_subplot(xlabel="step", ylabel="cross entropy", yscale="log").plot(losses)
figure.savefig(arguments.plot)
