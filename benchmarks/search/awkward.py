"""Models whose training loss is no plain guide to their score, or that learn nothing for a long while.

Each has `loss(x, y)` for a batch and `score(x, y)` for the validation set.
"""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import data
from benchmarks.models import dense


def sliced_distance(samples, real):
    """The Wasserstein distance between two sets of equal size, averaged over 128 directions."""
    directions = F.normalize(torch.randn(real.shape[1], 128, generator=torch.Generator().manual_seed(0)), dim=0)
    return ((samples @ directions).sort(0).values - (real @ directions).sort(0).values).square().mean().sqrt()


def neighbour_accuracy(features, labels):
    """How often a sample's nearest neighbour has its label."""
    features = F.normalize(features, dim=1)
    similarity = (features @ features.T).fill_diagonal_(-2)
    return (labels[similarity.argmax(1)] == labels).float().mean() + 0 * features.sum()  # NaN stays NaN.


class GAN(nn.Module):
    """Both players step at once. The loss has the gradients of both, and the generator's value, as scripts log it."""

    def __init__(self, size, width, latent, hinge=False):
        super().__init__()
        self.latent, self.hinge = latent, hinge
        self.generator = dense(latent, width, width, size)
        self.critic = dense(size, width, width, 1, activation=lambda: nn.LeakyReLU(0.2))

    def loss(self, x, y):
        fake = self.generator(torch.randn(len(x), self.latent))
        on_real, on_fake = self.critic(torch.cat([x.flatten(1), fake.detach()])).chunk(2)
        fooled = self.critic.requires_grad_(False)(fake)
        self.critic.requires_grad_(True)
        if self.hinge:
            critic, generator = (F.relu(1 - on_real) + F.relu(1 + on_fake)).mean(), -fooled.mean()
        else:
            critic, generator = (F.softplus(-on_real) + F.softplus(on_fake)).mean(), F.softplus(-fooled).mean()
        return generator + critic - critic.detach()

    def score(self, x, y):
        return sliced_distance(self.generator(torch.randn(len(x), self.latent)), x.flatten(1))


class Bandit(nn.Module):
    """REINFORCE on a classification task, where only the reward of the sampled label is seen."""

    def __init__(self, *widths):
        super().__init__()
        self.policy = dense(*widths)

    def loss(self, x, y):
        log_chances = self.policy(x).log_softmax(1)
        choice = (log_chances.detach() - torch.empty_like(log_chances).exponential_().log()).argmax(1)
        reward = (choice == y).float()
        return (F.nll_loss(log_chances, choice, reduction="none") * (reward - reward.mean())).mean()

    def score(self, x, y):
        return self.policy(x).softmax(1).gather(1, y[:, None]).mean()


class Steering(nn.Module):
    """A Gaussian policy pushes a mass to the origin. `x` holds starting positions and velocities."""

    def __init__(self, critic=False, moves=8):
        super().__init__()
        self.moves = moves
        self.policy, self.log_spread = dense(4, 32, 32, 2, activation=nn.Tanh), nn.Parameter(torch.full((2,), -0.7))
        self.critic = dense(4, 32, 1, activation=nn.Tanh) if critic else None

    @torch.no_grad()
    def _episodes(self, state):
        steps, spread = [], self.log_spread.exp()
        for _ in range(self.moves):
            push = self.policy(state) + spread * torch.randn(len(state), 2)
            velocity = 0.9 * state[:, 2:] + 0.4 * push.clamp(-2, 2)
            position = state[:, :2] + 0.4 * velocity
            steps.append((state, push, torch.exp(-2 * position.square().sum(1))))
            state = torch.cat([position, velocity], 1)
        return map(torch.stack, zip(*steps, strict=True))

    def loss(self, x, y):
        states, pushes, rewards = self._episodes(x)
        states, to_go = states.flatten(0, 1), rewards.flip(0).cumsum(0).flip(0)
        errors = (pushes.flatten(0, 1) - self.policy(states)) / self.log_spread.exp()
        surprise = (errors.square() / 2 + self.log_spread).sum(1)
        if self.critic is None:
            return (surprise * (to_go - to_go.mean(1, keepdim=True)).flatten()).mean()
        advantage = to_go.flatten() - self.critic(states)[:, 0]
        return (surprise * advantage.detach() + advantage.square() / 2).mean()

    def score(self, x, y):
        *_, rewards = self._episodes(x)
        return rewards.sum(0).mean()


class Diffusion(nn.Module):
    """Predicts the noise or, as a flow, the velocity. A flow is scored by its samples."""

    def __init__(self, size, width, flow=False):
        super().__init__()
        self.flow, self.network = flow, dense(size + 8, width, width, size, activation=nn.SiLU)

    def forward(self, x, time):
        angles = time * math.pi * torch.tensor([0.5, 1, 2, 4])
        return self.network(torch.cat([x, angles.sin(), angles.cos()], 1))

    def loss(self, x, y):
        x = x.flatten(1)
        noise, time = torch.randn_like(x), torch.rand(len(x), 1)
        if self.flow:
            return F.mse_loss(self(noise.lerp(x, time), time), x - noise)
        return F.mse_loss(self((time * math.pi / 2).cos() * x + (time * math.pi / 2).sin() * noise, time), noise)

    def score(self, x, y):
        if not self.flow:
            return self.loss(x, y)
        samples = torch.randn_like(x.flatten(1))
        for step in range(8):
            samples += self(samples, torch.full((len(x), 1), step / 8)) / 8
        return sliced_distance(samples, x.flatten(1))


class VAE(nn.Module):
    """The loss is summed over pixels, as in most examples."""

    def __init__(self, size, width, latent, top=None, beta=1.0):
        super().__init__()
        self.top, self.beta = top, beta
        self.encoder, self.decoder = dense(size, width, 2 * latent), dense(latent, width, size)

    def loss(self, x, y):
        x = x.flatten(1) / (self.top or 1)
        mean, log_variance = self.encoder(x).chunk(2, 1)
        decoded = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        error = F.binary_cross_entropy_with_logits if self.top else F.mse_loss
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error(decoded, x, reduction="sum") + self.beta * divergence) / len(x)

    score = loss


def _view(x):
    x = x.flatten(1)
    return F.dropout(x, 0.25) * (0.6 + 0.8 * torch.rand(len(x), 1)) + 0.3 * torch.randn_like(x)


def _matching_loss(left, right, sharpness):
    logits = sharpness * F.normalize(left, dim=1) @ F.normalize(right, dim=1).T
    pairs = torch.arange(len(left))
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


class SimCLR(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = dense(49, 96, 32, norm=nn.BatchNorm1d)

    def loss(self, x, y):
        return _matching_loss(*self.encoder(_view(torch.cat([x, x]))).chunk(2), sharpness=5)

    def score(self, x, y):
        return self.loss(x[:1000], y)


class CLIP(nn.Module):
    """Matches the upper half of an image with its lower half, at a learnt temperature."""

    def __init__(self):
        super().__init__()
        self.upper, self.lower = dense(98, 64, 32), dense(98, 64, 32)
        self.log_sharpness = nn.Parameter(torch.tensor(2.66))

    def loss(self, x, y):
        return _matching_loss(self.upper(x[:, 0, :7]), self.lower(x[:, 0, 7:]), self.log_sharpness.exp())

    def score(self, x, y):
        return self.loss(x[:1000], y)


class Distillation(nn.Module):
    """A student follows a moving average of itself across views. Its loss is lowest when it has collapsed."""

    def __init__(self):
        super().__init__()
        self.student, self.predictor = dense(49, 64, 12, norm=nn.BatchNorm1d), dense(12, 48, 12, norm=nn.BatchNorm1d)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def loss(self, x, y):
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
        return -F.cosine_similarity(self.predictor(self.student(_view(x))), self.teacher(_view(x))).mean()

    def score(self, x, y):
        return neighbour_accuracy(self.student(_view(x[:1500])), y[:1500])


class Classifier(nn.Module):
    """A network under cross-entropy, scored by its accuracy or on a random sample of the validation set."""

    def __init__(self, network, accuracy=False, sample=None):
        super().__init__()
        self.network, self.accuracy, self.sample = network(), accuracy, sample

    def loss(self, x, y):
        return F.cross_entropy(self.network(x), y)

    def score(self, x, y):
        rows = torch.randperm(len(x))[: self.sample]
        logits = self.network(x[rows])
        return (logits.argmax(1) == y[rows]).float().mean() if self.accuracy else F.cross_entropy(logits, y[rows])


class Denoiser(nn.Module):
    """Scored by its peak signal-to-noise ratio."""

    def __init__(self):
        super().__init__()
        self.network = dense(49, 96, 96, 49)

    def loss(self, x, y):
        return F.mse_loss(self.network(x + 0.3 * torch.randn_like(x)), x.flatten(1))

    def score(self, x, y):
        return 10 * torch.log10(9 / self.loss(x, y))


class PooledLoRA(nn.Module):
    """Low-rank adapters in the pretrained encoder's last attention, under its stock pooler and a new classifier."""

    def __init__(self, rank=4):
        super().__init__()
        encoder = data.encoder()
        self.layer = copy.deepcopy(encoder.encoder.layer[-1]).requires_grad_(False)
        self.pooler = copy.deepcopy(encoder.pooler).requires_grad_(False)
        self.down, self.up, self.out = nn.Linear(384, rank, bias=False), nn.Linear(rank, 384, False), nn.Linear(384, 6)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        """Only the first position reaches the pooler, so only its attention is computed."""
        attention, first = self.layer.attention, x[:, :1]
        values = attention.self.value(x) + 2 * self.up(self.down(x))
        parts = (attention.self.query(first), attention.self.key(x), values)
        mixed = F.scaled_dot_product_attention(*(part.unflatten(2, (12, 32)).transpose(1, 2) for part in parts))
        hidden = attention.output(mixed.transpose(1, 2).flatten(2), first)
        return self.out(self.pooler(self.layer.output(self.layer.intermediate(hidden), hidden)))
