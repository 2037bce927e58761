"""Tells which lamp of a traffic light is on. `Classifier` is served, and `Site` trains its weights."""

import numpy as np
from camera import COLOURS, picture

SIDE = 16


def chances(weights, images):
    scores = images.reshape(len(images), -1) @ weights["w"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


class Classifier:
    def __init__(self, weights):
        self.weights = weights
        self.inputs = {"image": ("FP32", [-1, SIDE, SIDE, 3])}
        self.outputs = {"chances": ("FP32", [-1, len(COLOURS)])}
        self.labels, self.mean, self.std = COLOURS, [0.5], [0.5]

    def predict(self, inputs):
        return {"chances": chances(self.weights, inputs["image"])}


class Site:
    def __init__(self):
        self.lamps, rng = np.arange(60) % len(COLOURS), np.random.default_rng()
        small = [picture(lamp, rng).resize((SIDE, SIDE)) for lamp in self.lamps]
        self.images = np.array(small, np.float32).reshape(len(small), -1) / 127.5 - 1

    def weights(self):
        return {"w": np.zeros((SIDE * SIDE * 3, len(COLOURS)), np.float32)}

    def fit(self, weights, current):
        images, wanted = self.images[:45], np.eye(len(COLOURS))[self.lamps[:45]]
        for _ in range(20):
            weights["w"] -= 0.02 * images.T @ (chances(weights, images) - wanted) / len(images)
        return weights, len(images)

    def evaluate(self, weights, current):
        return -np.log(chances(weights, self.images[45:])[np.arange(15), self.lamps[45:]]).mean()
