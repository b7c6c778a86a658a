"""A driving task: a camera and a speed, a simulator on a port of its own, and an encoder for the two.

apex train --import examples/driving.py --config examples/driving.toml --actors 2
"""

import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import apex

CAMERA = (24, 24, 3)


class Driving(gymnasium.Env):
    """It handles no errors. When the simulator crashes, apex closes this environment and builds another."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, CAMERA, np.uint8), speed=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(5)

    def __init__(self, actor: int = 0, first_port: int = 24_000, crash_chance: float = 0.0) -> None:
        port, program = first_port + actor, Path(__file__).with_name("driving_simulator.py")
        self.simulator = subprocess.Popen(
            [sys.executable, program, str(port), str(crash_chance)], stdout=subprocess.PIPE
        )
        if not self.simulator.stdout.readline():
            raise RuntimeError(f"the simulator could not start on port {port}")
        self.line = socket.create_connection(("127.0.0.1", port)).makefile("rwb")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        return self.ask(f"reset {self.np_random.integers(2**31)}")

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        observation, info = self.ask(str(action))
        return observation, float(observation["speed"][0]), not info["on_road"], False, info

    def close(self) -> None:
        self.simulator.kill()
        self.simulator.communicate()

    def ask(self, request: str) -> tuple[dict, dict]:
        self.line.write(f"{request}\n".encode())
        self.line.flush()
        if not (reply := self.line.read(12 + np.prod(CAMERA))):
            raise ConnectionError("the simulator has crashed")
        speed, offset, is_off_road = np.frombuffer(reply, np.float32, 3)
        camera = np.frombuffer(reply, np.uint8, offset=12).reshape(CAMERA)
        return {"camera": camera, "speed": [speed]}, {"on_road": not is_off_road, "off_centre": abs(offset)}


class CameraAndSpeed(nn.Module):
    """Gets images as floats from 0 to 1, with their channels first, and the frames of a stack among those."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], features: int = 64) -> None:
        super().__init__()
        self.camera = nn.Sequential(nn.Conv2d(shapes["camera"][0], 8, 4, stride=2), nn.ReLU(), nn.Flatten())
        seen = self.camera(torch.zeros(1, *shapes["camera"])).shape[1]
        self.joint = nn.Sequential(nn.Linear(seen + 1, features), nn.LayerNorm(features), nn.ReLU())

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.joint(torch.cat([self.camera(inputs["camera"] - 0.5), inputs["speed"]], dim=1))


gymnasium.register("Driving-v0", Driving, max_episode_steps=100)
apex.register_encoder("camera-and-speed", CameraAndSpeed)
