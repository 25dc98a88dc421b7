"""An environment: the model keeps a running total, and the game ends at its first mistake."""

import re


class RunningTotal:
    def reset(self, numbers: list[int]) -> str:
        first, second, *self.to_come = numbers
        self.total, self.prize = first + second, 1 / (len(numbers) - 1)
        return f"What is {first} + {second}?"

    def step(self, reply: str) -> tuple[str, float, bool]:
        said = re.findall(r"\d+", reply)
        if not said or int(said[-1]) != self.total:
            return "Wrong.", 0.0, True
        if not self.to_come:
            return "You win.", self.prize, True
        self.total += (number := self.to_come.pop(0))
        return f"Add {number} to that.", self.prize, False
