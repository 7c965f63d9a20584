"""The networks that the agents share."""

import math
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import nn

IMAGE_SIDE, IMAGE_FEATURES = 84, 512


def tensors(obs: Any, device: torch.device, batched: bool = True) -> Any:
    """Observations as a batch."""
    if isinstance(obs, dict):
        return {key: tensors(part, device, batched) for key, part in obs.items()}
    return torch.as_tensor(obs if batched else obs[None], device=device)


def mlp(inputs: int, hidden: list[int], outputs: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    sizes = [inputs, *hidden]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


class Encoder(nn.Module):
    """Turns a batch of observations into `size` features each. Images get the convolutions of DQN."""

    size: int

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.parts, self.convolutions = None, None
        shape = space.shape or ()
        if isinstance(space, spaces.Dict):
            parts = {key: Encoder(part) for key, part in space.items()}
            self.parts, self.size = nn.ModuleDict(parts), sum(part.size for part in parts.values())
        elif not isinstance(space, spaces.Box):
            raise TypeError(f"the agents take observations from Box and Dict spaces, not {space}")
        elif len(shape) == 3 and space.dtype == "uint8":
            self._channels_last, self.size = shape[2] < shape[0], IMAGE_FEATURES
            self.convolutions = nn.Sequential(
                *(
                    nn.Conv2d(min(shape[0], shape[2]), 32, 8, 4),
                    nn.ReLU(),
                    nn.Conv2d(32, 64, 4, 2),
                    nn.ReLU(),
                ),
                *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 7 * 7, self.size), nn.ReLU()),
            )
        else:
            self.size = math.prod(shape)

    def forward(self, obs: Any) -> torch.Tensor:
        if self.parts:
            return torch.cat([part(obs[key]) for key, part in self.parts.items()], 1)
        if not self.convolutions:
            return obs.reshape(len(obs), self.size).float()
        images = obs.permute(0, 3, 1, 2) if self._channels_last else obs
        if images.shape[2:] != (IMAGE_SIDE, IMAGE_SIDE):
            images = nn.functional.interpolate(images, IMAGE_SIDE)
        return self.convolutions(images / 255)
