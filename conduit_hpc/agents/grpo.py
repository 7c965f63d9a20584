"""GRPO on a small language model from Hugging Face. Its task is to go on in words that start with one letter.

A row of the queue `groups` is one prompt's responses. The queue's `max_staleness` bounds their age.
"""

import random
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import conduit_hpc as conduit
from conduit_hpc.agents.training import Checkpoints, Optimizer, count_so_far, read_params

PROMPTS = [
    "Yesterday we",
    "The weather is",
    "My friend",
    "In the city, people",
    "She looked up and",
    "It was",
]


@dataclass(frozen=True)
class Settings:
    """The job file's `params`."""

    model: str  # a name on the hub, or a folder
    updates: int
    group: int  # responses to a prompt
    length: int  # tokens of a response
    letter: str = "s"
    trained: str = "transformer.h.5."  # the start of the names of the parameters that learn
    lr: float = 1e-3
    clip: float = 0.2
    save_seconds: float = 900  # between checkpoints


def load(settings: Settings, device: torch.device) -> tuple[Any, dict[str, torch.nn.Parameter]]:
    model = AutoModelForCausalLM.from_pretrained(settings.model).to(device).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(settings.trained))
    return model, {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def actor(plane: conduit.Plane) -> None:
    settings, groups = read_params(Settings, plane), plane.table("groups")
    (model, weights), tokenizer = load(settings, plane.device), AutoTokenizer.from_pretrained(settings.model)
    torch.manual_seed(plane.seed)
    prompts = random.Random(plane.seed)
    while (version := plane.pull_weights(weights, min_version=1)) and plane.running:
        prompt = torch.tensor(tokenizer.encode(prompts.choice(PROMPTS)), device=plane.device)
        tokens, log_probs, cache = [prompt.expand(settings.group, -1)], [], None
        for _ in range(settings.length):
            output = model(tokens[-1], past_key_values=cache, use_cache=True, logits_to_keep=1)
            logs, cache = output.logits[:, -1].log_softmax(1), output.past_key_values
            tokens.append(torch.multinomial(logs.exp(), 1))
            log_probs.append(logs.gather(1, tokens[-1]))
        responses = torch.cat(tokens[1:], 1)
        words = [tokenizer.decode(token).lower() for token in responses.flatten()]
        hits = torch.tensor([word.startswith(f" {settings.letter}") for word in words])
        rewards = hits.view_as(responses).float().mean(1)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        groups.add(
            {
                "prompt": prompt,
                "responses": responses,
                "log_probs": torch.cat(log_probs, 1),
                "advantages": advantages,
            }
        )
        plane.log(steps=version, reward=rewards.mean())


def learner(plane: conduit.Plane) -> None:
    settings, groups = read_params(Settings, plane), plane.table("groups")
    model, weights = load(settings, plane.device)
    optimizer = Optimizer(weights.values(), settings.lr, max_norm=1)
    checkpoints = Checkpoints(plane, settings.save_seconds, optimizer=optimizer)
    update = count_so_far(plane, "updates")
    plane.push_weights(weights)
    for batch in islice(groups, max(settings.updates - update, 0)):
        gains = []
        for row, length in enumerate(batch.lengths["prompt"].tolist()):
            responses, advantages = batch["responses"][row], batch["advantages"][row, :, None]
            tokens = torch.cat(
                [batch["prompt"][row, :length].expand(settings.group, -1), responses[:, :-1]], 1
            )
            logs = model(tokens, logits_to_keep=settings.length).logits.log_softmax(2)
            ratios = (logs.gather(2, responses[..., None])[..., 0] - batch["log_probs"][row]).exp()
            gains.append(
                torch.min(
                    ratios * advantages, ratios.clamp(1 - settings.clip, 1 + settings.clip) * advantages
                )
            )
        optimizer.step(-torch.stack(gains).mean())
        plane.push_weights(weights)
        update += 1
        checkpoints.now_and_then(updates=update)
    checkpoints.if_interrupted(updates=update)
    if plane.rank == 0:
        torch.save({name: its.detach() for name, its in weights.items()}, plane.output / "trained.pt")
