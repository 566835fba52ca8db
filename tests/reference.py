"""The algorithms, with dense n×n matrices in float64. It imports nothing of ours.

Each optimizer is a generator: send it a Euclidean gradient, and it yields the next point.
"""

import itertools

import numpy as np
import torch


def skew(x, m, s):
    """Equation 1 of the generalized Stiefel paper."""
    half = m @ x.conj().T - x @ (x.conj().T @ s @ m @ x.conj().T) / 2
    return half - half.conj().T


def cayley(x, w, s, alpha, iterations=None):
    """Its equations 2 and 3."""
    eye, ws = np.eye(len(x)), w @ s
    if iterations is None:
        return np.linalg.solve(eye - alpha / 2 * ws, (eye + alpha / 2 * ws) @ x)
    y = x + alpha * ws @ x
    for _ in range(iterations):
        y = x + alpha / 2 * ws @ (x + y)
    return y


def _move(x, m, s, step, q, iterations):
    w = skew(x, m, s)
    norm = np.sqrt(abs(np.trace(w @ s @ w @ s)))  # ‖W‖_F in coordinates that whiten S
    alpha = step if q is None else min(step, 2 * q / (norm + 1e-8))
    return cayley(x, w, s, alpha, iterations), w @ s @ x


def _raised(g, s, gradient):
    return np.linalg.solve(s, g) if gradient == "riemannian" else g


def cayley_sgd(x, s, lr, momentum=0.9, q=0.5, iterations=None, gradient="riemannian"):
    m = np.zeros_like(x)
    while True:
        g = yield x
        x, m = _move(x, momentum * m - _raised(g, s, gradient), s, lr, q, iterations)


def cayley_adam(
    x, s, lr, betas=(0.9, 0.99), eps=1e-8, q=0.5, iterations=None, gradient="riemannian"
):
    m, v = np.zeros_like(x), 0.0
    for k in itertools.count(1):
        g = yield x
        p = _raised(g, s, gradient)
        m = betas[0] * m - (1 - betas[0]) * p
        v = betas[1] * v + (1 - betas[1]) * np.trace(g.conj().T @ p).real
        step = lr / ((1 - betas[0] ** k) * np.sqrt(v / (1 - betas[1] ** k) + eps))
        x, m = _move(x, m, s, step, q, iterations)


def _clipped_tangent(y, g, clip):
    h = g - (y @ g) * y
    return h * clip / np.linalg.norm(h) if clip and np.linalg.norm(h) > clip else h


def _exp(y, h):
    """Equation 7 of the batch-norm paper."""
    t = np.linalg.norm(h)
    return y * np.cos(t) + h / t * np.sin(t)


def _translate(y, delta, h):
    """Its equation 8."""
    t = np.linalg.norm(h)
    u = h / t
    return delta - (u * (1 - np.cos(t)) + y * np.sin(t)) * (u @ delta)


def sgd_g(y, lr, momentum=0.9, clip=0.1):
    tau = np.zeros_like(y)
    while True:
        g = yield y
        d = momentum * tau - lr * _clipped_tangent(y, g, clip)
        y, tau = _exp(y, d), _translate(y, d, d)


def adam_g(y, lr, betas=(0.9, 0.99), eps=1e-8, clip=0.1):
    tau, v = np.zeros_like(y), 0.0
    for t in itertools.count(1):
        g = yield y
        h = _clipped_tangent(y, g, clip)
        m = betas[0] * tau + (1 - betas[0]) * h
        v = betas[1] * v + (1 - betas[1]) * h @ h
        d = -lr * np.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) * m / np.sqrt(v + eps)
        y, tau = _exp(y, d), _translate(y, m, d)


class Search:
    """The first paper's equation 4, X = R⁻¹Q, by autograd and `torch.optim.Adam`.

    `rule` is `cayley_sgd` or `cayley_adam`, and moves Q on the ordinary Stiefel manifold.
    """

    def __init__(self, x, kind, channels, rule, lr, penalty=0.0, power=2.0):
        n = len(x)
        sizes = {"dense": [n], "kronecker": [channels, n // channels], "diagonal": []}[kind]
        eyes = [torch.eye(size, dtype=x.dtype) for size in sizes] or [torch.ones(n, dtype=x.dtype)]
        self.factors = [eye.requires_grad_() for eye in eyes]
        self.adam = torch.optim.Adam(self.factors)
        self.q, self.penalty, self.power = x.clone(), penalty, power
        self.kernels = rule(x.numpy().copy(), np.eye(n), lr)
        next(self.kernels)

    def r(self):
        first, *rest = self.factors
        if rest:
            return torch.kron(first, *rest)
        return first if first.dim() == 2 else first.diag()

    def x(self):
        return torch.linalg.inv(self.r()) @ self.q

    def step(self, loss_of, overlap_lr, moves_kernels):
        self.q.requires_grad_()
        loss = loss_of(self.x())
        if self.penalty:
            excess = self.r().mH @ self.r() - torch.eye(len(self.q))
            loss = loss + self.penalty * torch.linalg.matrix_norm(excess) ** self.power
        self.adam.zero_grad()
        loss.backward()
        gradient, self.q = self.q.grad, self.q.detach()
        if moves_kernels:
            self.q = torch.tensor(self.kernels.send(gradient.resolve_conj().numpy()))
        if overlap_lr:
            self.adam.param_groups[0]["lr"] = overlap_lr
            self.adam.step()


def msign(v, s):
    """Muon's five Newton–Schulz steps, taken on the singular values of the whitened matrix."""
    root = np.linalg.cholesky(s).conj().T
    left, values, right = np.linalg.svd(root @ v, full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return np.linalg.solve(root, (left * values) @ right)


def cayley_muon(x, s, lr, momentum=0.8):
    m = np.zeros_like(x)
    while True:
        p = np.linalg.solve(s, (yield x))
        m = momentum * m + p
        v = p + momentum * m
        normal = v - skew(x, v, s) @ s @ x
        share = np.vdot(normal, s @ normal).real / np.vdot(v, s @ v).real
        x = cayley(x, skew(x, -msign(v - share * normal, s), s), s, lr)


def grassmann_muon(filters, lr, momentum=0.8):
    def tangent(vectors):
        return np.array(
            [_clipped_tangent(y, g, None) for y, g in zip(filters, vectors, strict=True)]
        )

    m = np.zeros_like(filters)
    while True:
        g = yield filters
        m = momentum * m + g
        v = g + momentum * m
        normal = v - tangent(v)
        share = (normal**2).sum(1, keepdims=True) / (v**2).sum(1, keepdims=True)
        d = tangent(msign(v - share * normal, np.eye(len(g)))) * max(1, len(g) / g.shape[1]) ** 0.5
        filters = np.array([_exp(y, -lr * u) for y, u in zip(filters, d, strict=True)])
