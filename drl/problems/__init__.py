"""The teaching problems, as Gymnasium environments. Importing `drl` registers them."""

import gymnasium as gym


def register() -> None:
    for name, entry_point, limit in [
        ("RobotMaze", "maze_env:RobotMazeEnv", 100),
        ("Maze", "maze_env:MazeEnv", None),  # its limit follows its size
        ("Bicycle", "bicycle:BicycleEnv", 100_000),
        ("Crawler", "crawler:CrawlerEnv", 1000),
    ]:
        # The tests run Gymnasium's checker. Its wrapper would cost a tabular agent a tenth of its time.
        gym.register(f"drl/{name}-v0", f"drl.problems.{entry_point}", max_episode_steps=limit, disable_env_checker=True)
