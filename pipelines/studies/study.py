"""A study: arms that are trained with the same settings and scored on the same frames."""

from dataclasses import dataclass, field

from plumeforge.cluster.cache.stages import Stage, define_stage
from plumeforge.errors import InputError
from plumeforge.pipelines.evaluation.scoring import score_frames


@dataclass(frozen=True)
class TrainingRun:
    """One seed of one arm."""

    seed: int
    model: Stage
    scores: dict[str, Stage]
    """The scoring stages, by the name of the scored set."""


@dataclass
class DataSplits:
    """The stages that write a detection study's frames. A list is empty if the data has no frames of that kind."""

    train: list[Stage]
    train_clear: list[Stage]
    backgrounds: list[Stage]
    scored: dict[str, Stage]
    cameras: set[str]
    """The cameras of the backgrounds, including those of which no frame was sampled."""


@dataclass(frozen=True)
class CheckPlan:
    """The clips of the check before deploying. Only the saved model is scored on them."""

    clips: Stage
    cameras: set[str]

    def create_scoring_stage(self, training: TrainingRun) -> Stage:
        """Return the stage that scores the clips with the model of `training`."""
        return define_stage("score the check", score_frames)(model=training.model.output, frames=self.clips.output)


@dataclass
class Study:
    """The stage graph of a recipe."""

    arms: dict[str, list[TrainingRun]]
    sets: dict[str, Stage]
    """The frames of `held_out`, `val`, `test` and any extra sets."""
    comparisons: list[tuple[str, str]]
    """Pairs of an arm and its control, in descending order of importance."""
    report_stages: list[Stage] = field(default_factory=list)
    """Stages whose summaries and images go in the report."""
    check: CheckPlan | None = None

    def get_scoring_stages(self, *set_names: str) -> list[Stage]:
        """Return every training stage, then the stages that score the named sets."""
        runs = [run for arm in self.arms.values() for run in arm]
        scoring_stages = [run.scores[name] for run in runs for name in set_names if name in run.scores]
        return [run.model for run in runs] + scoring_stages


def select_arms(requested: list[str] | None, available: list[str]) -> list[str]:
    """Return the `requested` arms in the order of `available`, or all of `available` for None."""
    if requested is None:
        return available
    if not requested or set(requested) - set(available):
        raise InputError(f"arms={requested}: with this recipe's data, choose from {', '.join(available)}")
    return [name for name in available if name in requested]
