"""Federated averaging of a tanh network in float64 NumPy, with its gradients derived by hand."""

import numpy as np


def logits(weights, x):
    w1, b1, w2, b2 = weights
    return np.tanh(x @ w1 + b1) @ w2 + b2


def log_softmax(z):
    shifted = z - z.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def loss_and_gradients(weights, x, y):
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1 + b1)
    log_p = log_softmax(hidden @ w2 + b2)
    one_hot = np.eye(len(b2))[y]
    d_logits = (np.exp(log_p) - one_hot) / len(x)
    d_hidden = d_logits @ w2.T * (1 - hidden**2)
    gradients = [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)]
    return -(one_hot * log_p).sum() / len(x), gradients


class Sgd:
    def __init__(self, learning_rate, momentum=0.0):
        self.rate, self.momentum, self.velocity = learning_rate, momentum, 0.0

    def step(self, gradient):
        self.velocity = self.momentum * self.velocity + gradient
        return self.rate * self.velocity


class Adam:
    def __init__(self, learning_rate, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
        self.rate, self.beta_1, self.beta_2, self.epsilon = learning_rate, beta_1, beta_2, epsilon
        self.m = self.v = self.t = 0

    def step(self, gradient):
        self.t += 1
        self.m = self.beta_1 * self.m + (1 - self.beta_1) * gradient
        self.v = self.beta_2 * self.v + (1 - self.beta_2) * gradient**2
        rate = self.rate * np.sqrt(1 - self.beta_2**self.t) / (1 - self.beta_1**self.t)
        return rate * self.m / (np.sqrt(self.v) + self.epsilon)


def fed_avg(weights, cohorts, client_optimizer, server_optimizer, weighted):
    """Yields the weights and the mean loss after each cohort, a list of lists of batches."""
    weights = [w.astype(np.float64) for w in weights]
    server = [server_optimizer() for _ in weights]
    for cohort in cohorts:
        deltas, counts, loss_sum = [], [], 0.0
        for batches in cohort:
            local, optimizers = weights, [client_optimizer() for _ in weights]
            for x, y in batches:
                loss, gradients = loss_and_gradients(local, x.astype(np.float64), y)
                local = _descend(local, optimizers, gradients)
                loss_sum += loss * len(x)
            deltas.append([start - end for start, end in zip(weights, local, strict=True)])
            counts.append(sum(len(x) for x, _ in batches))
        shares = counts if weighted else None
        means = [np.average(d, axis=0, weights=shares) for d in zip(*deltas, strict=True)]
        weights = _descend(weights, server, means)
        yield weights, loss_sum / sum(counts)


def _descend(weights, optimizers, gradients):
    return [w - o.step(g) for w, o, g in zip(weights, optimizers, gradients, strict=True)]
