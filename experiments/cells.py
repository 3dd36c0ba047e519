"""Defines the profiles, and the cells of each table and figure."""

from dataclasses import dataclass

DATA_SETS = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
METHODS = {
    "original": "Original",
    "retrain": "Retrain",
    "tune": "Tune",
    "insertion": "SALT, insertion",
    "residual": "SALT, residual",
    "selection": "Selection, no training",
    "default": "Our default recipe",
}
UNTRAINED = ("original", "selection")
SPLITS = ("BeforeBlock1", "AfterBlock1", "AfterBlock2", "AfterBlock3")
LOSS_RATES = (0.0, 0.25, 0.5, 0.75)
USER_CLASSES = 5  # the first classes of the data set


@dataclass(frozen=True)
class Profile:
    """The size of a run.

    Attributes:
        name: The value of --profile.
        trials: The number of trials in Table 4.
        sweep_trials: The number of trials in the other studies.
        epochs: The maximum number of epochs for each data set.
        images: The maximum number of training and validation images. Test images are never limited.
        noises: The noise levels of the noise study.
        attack_steps: The training steps of each attacker.
        jobs: The number of cells that run in parallel.
    """

    name: str
    trials: int
    sweep_trials: int
    epochs: dict[str, int]
    images: int | None
    noises: tuple[float, ...]
    attack_steps: int
    jobs: int


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("full", 10, 10, {"cifar10": 100, "cifar100": 100}, None, tuple(n / 10 for n in range(16)), 5000, 1),
        Profile("cpu", 3, 1, {"cifar10": 2, "cifar100": 5}, 6000, (0.0, 0.5, 1.0, 1.5), 250, 2),
        Profile("smoke", 2, 1, {"cifar10": 1, "cifar100": 1}, 200, (0.0, 1.5), 2, 2),
    )
}


@dataclass(frozen=True)
class Cell:
    """One method under one set of conditions. The trial is the seed."""

    method: str
    data: str = "cifar10"
    split: str = "AfterBlock2"
    loss_rate: float = 0.0
    noise: float = 0.0
    all_classes: bool = False
    trial: int = 0

    @property
    def name(self) -> str:
        classes = "all classes" if self.all_classes else "the user's classes"
        conditions = f"{self.split}, loss {self.loss_rate:g}, noise {self.noise:g}"
        return f"{self.data}, {classes}, {conditions}: {self.method}, trial {self.trial}"

    @property
    def timed(self) -> bool:
        """Whether it is in Table 4."""
        return self == Cell(self.method, self.data, trial=self.trial)

    @property
    def paced(self) -> bool:
        """Whether the link is throttled. The first trial measures transfer time, and the others compute time."""
        return self.timed and self.trial == 0 and self.method not in UNTRAINED

    @property
    def attacked(self) -> bool:
        """Whether the inversion attacks run on this cell."""
        return self.all_classes or (self.noise > 0 and self.method != "selection")


Grid = dict[str, dict[str | float, list[Cell]]]
"""A study's trials, by method and then by the setting that it varies."""


def build_studies(profile: Profile) -> dict[str, Grid]:
    """Return the grid of each study, by name."""

    def build_grid(methods: tuple[str, ...], setting: str, values: tuple, trials: int, **fixed: object) -> Grid:
        return {
            method: {
                value: [
                    Cell(method, **{setting: value}, **fixed, trial=trial)
                    for trial in range(1 if method in UNTRAINED else trials)
                ]
                for value in values
            }
            for method in methods
        }

    sweep_trials = profile.sweep_trials
    compared_methods = ("original", "retrain", "tune", "residual", "selection")
    return {
        "table": build_grid(tuple(METHODS), "data", tuple(DATA_SETS), profile.trials),
        "noise": build_grid(
            ("original", "residual", "default"), "noise", profile.noises, sweep_trials, all_classes=True
        ),
        "combined": build_grid(
            ("original", "residual", "selection", "default"), "noise", (1.0,), sweep_trials, loss_rate=0.5
        ),
        "loss": build_grid((*compared_methods, "default"), "loss_rate", LOSS_RATES, sweep_trials),
        "splits": build_grid(compared_methods, "split", SPLITS, sweep_trials),
    }


def list_cells(grid: Grid) -> list[Cell]:
    """Return every trial of a study."""
    return [cell for row in grid.values() for trials in row.values() for cell in trials]
