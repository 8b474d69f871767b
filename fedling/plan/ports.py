"""The names under which a plan's graphs take and return values.

A step returns the loss and, for each tensor or optimizer slot that it moves, the next value.
Tensors go by their position in the plan, which keeps long torch names off the link.
"""

SAMPLES = "x"
TARGETS = "y"
SHARES = "s"
"""Each sample's share of the loss. Shares sum to one, and a row of padding has none. In a
private step a whole sample has a share of one."""
LEARNING_RATE = "r"
PULL = "p"
OFFSETS = "o"
"""Added to each sample's logits before the loss."""
LOSS = "loss"
NORMS = "norms"
OUTPUT = "output"
ADAM_STEPS = "t"
NEXT = "'"
"""Appended to an input's name, it names the value that replaces it after a step."""


def tensor(position: int) -> str:
    return f"w{position}"


def moments(position: int) -> tuple[str, str]:
    """Adam's running means of a weight's gradient and of its square."""
    return f"m{position}", f"v{position}"


def velocity(position: int) -> str:
    return f"b{position}"


def centre(position: int) -> str:
    """What a weight is pulled toward."""
    return f"c{position}"


def gradient(position: int) -> str:
    return f"g{position}"


def carriers(position: int) -> tuple[str, str]:
    """A weight's left and right carrier."""
    return f"l{position}", f"q{position}"


def factors(position: int) -> tuple[str, str]:
    """The gradients of those carriers."""
    return f"gl{position}", f"gq{position}"


def mask(released: str) -> str:
    """It marks what counts of a gradient or a factor."""
    return f"k{released}"


def feature(position: int) -> str:
    return f"f{position}"


def noise(position: int) -> str:
    return f"n{position}"
