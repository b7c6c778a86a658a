"""A stand-in for a simulator such as CARLA: a server on a port, with a camera, that sometimes crashes.

A request is a line: "reset SEED", or an action's number. A reply is three float32s and the camera's bytes.
"""

import os
import socket
import sys

import numpy as np

SIDE = 24


class World:
    """A car on a winding road, which is 2 wide."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.phase, self.winding = rng.uniform(0, 2 * np.pi), rng.uniform(0.1, 0.2)
        self.distance, self.speed, self.x = 0.0, 0.4, self.centre(0)

    def centre(self, distance: float | np.ndarray) -> float | np.ndarray:
        return 2 * np.sin(self.phase + self.winding * distance)

    def drive(self, action: int) -> None:
        """The actions are left, right, faster, slower and none."""
        self.speed = float(np.clip(self.speed + 0.2 * ((action == 2) - (action == 3)), 0.2, 1))
        self.x += 0.4 * ((action == 1) - (action == 0))
        self.distance += self.speed

    def reply(self) -> bytes:
        ahead, across = np.linspace(8, 0, SIDE)[:, None], np.linspace(-3, 3, SIDE)
        is_road = np.abs(self.x + across - self.centre(self.distance + ahead)) < 1
        camera = np.where(is_road[..., None], (90, 90, 90), (40, 200, 40)).astype(np.uint8)
        offset = self.x - self.centre(self.distance)
        return np.array([self.speed, offset, abs(offset) > 1], np.float32).tobytes() + camera.tobytes()


def serve(port: int, crash_chance: float) -> None:
    with socket.create_server(("127.0.0.1", port)) as listener:
        print("ready", flush=True)
        listener.settimeout(60)
        client, _ = listener.accept()
    world, rng = World(0), np.random.default_rng()
    with client, client.makefile() as requests:
        for request in requests:
            if request.startswith("reset"):
                world = World(int(request.split()[1]))
            elif rng.random() < crash_chance:
                os._exit(139)
            else:
                world.drive(int(request))
            client.sendall(world.reply())


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
