"""The stages that pre-train a classifier, adapt it, and score frames from their stored tokens."""

import io
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import read_rows, write_shard
from plumeforge.cluster.training.batches import Sampler
from plumeforge.cluster.training.loop import run_training_loop
from plumeforge.cluster.training.step import TrainStepRunner
from plumeforge.errors import InputError
from plumeforge.models.adaptation.adda import AdaptationLearner
from plumeforge.models.adaptation.classifier import (
    ClassificationBatch,
    Classifier,
    PretrainingLearner,
    compute_smoke_probability,
)
from plumeforge.models.adaptation.collapse import compute_collapse_metrics
from plumeforge.models.learning import DomainPair
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction
from plumeforge.pipelines.evaluation.scoring import create_score_row
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.recipes.training import AdaptationSettings, ClassifierSettings
from plumeforge.pipelines.serving.metadata import NETWORK_FILE, ModelMetadata
from plumeforge.pipelines.serving.runtimes import load_module
from plumeforge.pipelines.serving.weights import load_weights, save_weights
from plumeforge.pipelines.training.pretrained import check_backbone

PROBE_COUNT = 256  # The tiles of each domain on which adaptation is monitored.
ENCODING_BATCH_SIZE = 32


class TileDataset:
    """Tiles as an encoder takes them: (N, C) stored tokens if there are any, else (H, W, 3) uint8 pixels."""

    def __init__(self, frame_paths: list[StoragePath], token_paths: list[StoragePath], size_px: int):
        self.frames = list(read_stored_frames(*frame_paths))
        self.tokens = [row["tokens"] for path in token_paths for row in read_rows(path)]
        self.labels = np.array([frame.label != "clear" for frame in self.frames], np.int64)
        self.size_px = size_px

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Tensor:
        if self.tokens:
            return torch.from_numpy(np.load(io.BytesIO(self.tokens[index].read())))
        return torch.tensor(resize_image(self.frames[index].read_pixels(), self.size_px, self.size_px))

    def get_probe_indices(self) -> np.ndarray:
        """Return up to `PROBE_COUNT` evenly spaced indices."""
        return np.linspace(0, len(self) - 1, min(PROBE_COUNT, len(self))).astype(int)

    @torch.no_grad()
    def encode_tiles(self, encoder: nn.Module, indices: np.ndarray) -> Tensor:
        """Return the (len(indices), D) features that `encoder` gives the tiles at `indices`."""
        device = next(encoder.parameters()).device
        features = []
        for start in range(0, len(indices), ENCODING_BATCH_SIZE):
            inputs = torch.stack([self[index] for index in indices[start : start + ENCODING_BATCH_SIZE]]).to(device)
            features.append(encoder(inputs if self.tokens else inputs.permute(0, 3, 1, 2) / 255))
        return torch.cat(features)

    def create_balanced_sampler(self) -> Sampler[ClassificationBatch]:
        """Return a sampler that draws smoke and clear tiles equally often."""
        clear_indices = np.flatnonzero(self.labels == 0)
        smoke_indices = np.flatnonzero(self.labels == 1)
        if not len(clear_indices) or not len(smoke_indices):
            raise InputError(
                "a classifier needs both smoke and clear images; "
                f"got {len(smoke_indices)} smoke and {len(clear_indices)} clear"
            )

        def sample_example(rng: np.random.Generator) -> ClassificationBatch:
            index = int(rng.choice(smoke_indices if rng.integers(2) else clear_indices))
            return ClassificationBatch(self[index], torch.tensor(self.labels[index]))

        return sample_example


def check_classifier(settings: ClassifierSettings) -> None:
    """Raise InputError unless `settings.trunk` is a timm model that has the feature map `settings.feature_level`."""
    check_backbone(settings.trunk)
    if settings.frozen or settings.feature_level is None:
        return
    try:
        with torch.no_grad():
            classifier = Classifier(settings.trunk, False, feature_level=settings.feature_level).eval()
            classifier(torch.zeros(1, 3, settings.size_px, settings.size_px))
    except (AssertionError, RuntimeError, TypeError, IndexError) as error:
        raise InputError(
            f"classifier.feature_level: {settings.trunk} has no channels-first feature map {settings.feature_level} at "
            f"{settings.size_px} px; set it to null"
        ) from error


def _save_classifier(output_path: StoragePath, classifier: Classifier, size_px: int) -> None:
    save_weights(output_path, classifier.state_dict())
    metadata = ModelMetadata(task="classification", network=dict(classifier.description), input_px=(size_px, size_px))
    metadata.write_file(output_path / NETWORK_FILE)


def _load_classifier(model_path: StoragePath) -> tuple[Classifier, int]:
    """Return the classifier at `model_path`, and the side of its input in pixels."""
    metadata = ModelMetadata.read_file(model_path / NETWORK_FILE)
    classifier = load_module(model_path, metadata)
    assert isinstance(classifier, Classifier)
    return classifier, metadata.input_px[0]


def pretrain_classifier(
    context: StageContext,
    settings: ClassifierSettings,
    seed: int,
    frames: list[StoragePath],
    tokens: list[StoragePath],
    weights: list[StoragePath],
) -> None:
    """Train a classifier on the labelled `frames` or, if its backbone is frozen, on their `tokens`."""
    torch.manual_seed(seed)
    classifier = Classifier(settings.trunk, settings.frozen, load_weights(weights), settings.feature_level)
    learner = PretrainingLearner(classifier, settings.learning_rate)
    sampler = TileDataset(frames, tokens, settings.size_px).create_balanced_sampler()
    is_primary = run_training_loop(
        context, learner, sampler, settings, seed, learning_rate_key="classifier.learning_rate"
    )
    if is_primary:
        _save_classifier(context.output_path, classifier, settings.size_px)


def _encode_probes(encoder: nn.Module, source: TileDataset, target: TileDataset) -> DomainPair:
    return DomainPair._make(dataset.encode_tiles(encoder, dataset.get_probe_indices()) for dataset in (source, target))


@torch.no_grad()
def _measure_collapse(head: nn.Module, before: DomainPair, after: DomainPair, source: TileDataset) -> dict[str, Any]:
    """Return the `CollapseMetrics` of the probe tiles' features `before` and `after` adaptation."""
    before, after = (
        DomainPair._make(compute_smoke_probability(head(features)).cpu() for features in pair)
        for pair in (before, after)
    )
    source_labels = torch.from_numpy(source.labels[source.get_probe_indices()])
    return dict(compute_collapse_metrics(before, after, source_labels))


def _plot_features(before: DomainPair, after: DomainPair) -> bytes:
    """Return a PNG of both domains' (N, D) features, projected on the source's first two principal axes."""
    from matplotlib.figure import Figure

    principal_axes = torch.linalg.svd(before.source - before.source.mean(0), full_matrices=False).Vh[:2].T
    figure = Figure((8, 3.6), layout="constrained")
    plots = figure.subplots(1, 2, sharex=True, sharey=True)
    for plot, title, domain_features in zip(plots, ("before", "after"), (before, after), strict=True):
        for domain, features in domain_features._asdict().items():
            x, y = (features @ principal_axes).T.cpu()
            plot.scatter(x, y, s=8, alpha=0.6, label=domain)
        plot.set(title=f"Features {title} adaptation", xticks=[], yticks=[])
        plot.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def adapt_classifier(
    context: StageContext,
    settings: AdaptationSettings,
    adversarial: bool,
    seed: int,
    model: StoragePath,
    frames: list[StoragePath],
    tokens: list[StoragePath],
    target_frames: list[StoragePath],
    target_tokens: list[StoragePath],
) -> dict[str, Any] | None:
    """Adapt the classifier `model` from the source `frames` to `target_frames`, whose labels the study has removed.

    Returns:
        The last encoder's `CollapseMetrics` on the primary worker, and None on the others.
    """
    classifier, size_px = _load_classifier(model)
    source = TileDataset(frames, tokens, size_px)
    target = TileDataset(target_frames, target_tokens, size_px)
    sample_source = source.create_balanced_sampler()
    torch.manual_seed(seed)
    learner = AdaptationLearner(
        classifier,
        adversarial=adversarial,
        coral_peak=settings.coral_peak,
        coral_ramp=settings.coral_ramp,
        coral_on_features=settings.coral_on_features,
        target_statistics=settings.target_statistics,
        encoder_rate=settings.encoder_rate,
        discriminator_rate=settings.discriminator_rate,
    )

    def sample_example(rng: np.random.Generator) -> DomainPair:
        return DomainPair(sample_source(rng).inputs, target[int(rng.integers(len(target)))])

    encode_unadapted_probes = cache(lambda: _encode_probes(learner.source_encoder, source, target))

    def guard_encoder(runner: TrainStepRunner[DomainPair], step: int) -> dict[str, float]:
        features = _encode_probes(learner.target_encoder, source, target)
        metrics = _measure_collapse(learner.head, encode_unadapted_probes(), features, source)
        if not metrics["collapsed"]:
            learner.accepted_encoder.load_state_dict(learner.target_encoder.state_dict())
        return metrics

    is_primary = run_training_loop(
        context,
        learner,
        sample_example,
        settings,
        seed,
        learning_rate_key="adaptation.encoder_rate or adaptation.discriminator_rate",
        validation_hook=guard_encoder if settings.guard else None,
    )
    if not is_primary:
        return None
    encoder = learner.accepted_encoder if settings.guard else learner.target_encoder
    classifier.encoder.load_state_dict(encoder.state_dict())
    _save_classifier(context.output_path, classifier, size_px)
    before = encode_unadapted_probes()
    last = _encode_probes(learner.target_encoder, source, target)
    saved = _encode_probes(encoder, source, target) if settings.guard else last
    (context.output_path / "features.png").write(_plot_features(before, before._replace(target=saved.target)))
    return _measure_collapse(learner.head, before, last, source)


def score_tokens(context: StageContext, model: StoragePath, frames: StoragePath, tokens: StoragePath) -> None:
    """Write the rows of `score_frames` from stored `tokens`, so that the frozen backbone runs once for all arms."""
    classifier, size_px = _load_classifier(model)
    dataset = TileDataset([frames], [tokens], size_px)
    with torch.no_grad():
        features = dataset.encode_tiles(classifier.encoder, np.arange(len(dataset)))
        scores = compute_smoke_probability(classifier.head(features))
    rows = (
        create_score_row(index, FramePrediction(frame, np.array([[0, 0, frame.width, frame.height, score]]), False))
        for index, (frame, score) in enumerate(zip(dataset.frames, scores.tolist(), strict=True))
    )
    write_shard(context.output_path, 0, rows)
