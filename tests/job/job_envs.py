"""A task that any sound agent learns in seconds."""

import gymnasium
import numpy as np


class Mimic(gymnasium.Env):
    """The best action is the observation. A random policy's return is about -7, and the best is 0."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        reward = -float(abs(action - self.obs)[0])
        return self.reset()[0], reward, False, False, {}


gymnasium.register("Mimic-v0", Mimic, max_episode_steps=10)
