"""Mao et al.'s smoke classifier: an encoder M and a linear classifier C, pre-trained by equation 5."""

from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plumeforge.models.backbones import Weights, create_max_pooled_backbone, create_pooled_backbone
from plumeforge.models.learning import Learner, Phases, get_trainable_parameters

NECK_WIDTH = 128
TOKEN_DROPOUT = 0.1
LR_HALVING_COUNT = 10  # The paper halves the learning rate after every 10 of 100 epochs.


class ClassifierDescription(TypedDict):
    """The arguments that rebuild a `Classifier`. They are stored in `model.json`."""

    trunk: str
    frozen: bool
    feature_level: NotRequired[int | None]


class ClassificationBatch(NamedTuple):
    inputs: Tensor
    """Images or, if the backbone is frozen, its (B, N, C) tokens."""
    labels: Tensor
    """1 for smoke and 0 for clear."""


class TokenExtractor(nn.Module):
    """A frozen backbone's features at each position, as (B, N, C) tokens. They can be computed once and cached."""

    def __init__(self, backbone: nn.Sequential):
        super().__init__()
        self.normalise = backbone[0]
        self.network: Any = backbone[1].requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        features = self.network.forward_features(self.normalise(images))
        if features.ndim == 3:
            return features
        if getattr(self.network, "output_fmt", None) == "NHWC":
            return features.flatten(1, 2)
        return features.flatten(2).transpose(1, 2)


class Neck(nn.Module):
    """Projects each token, then max-pools over positions, since a plume may fill a hundredth of a tile."""

    def __init__(self, width: int):
        super().__init__()
        # `each` is a stored weight key.
        self.each = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout1d(TOKEN_DROPOUT), nn.Linear(width, NECK_WIDTH), nn.GELU()
        )

    def forward(self, tokens_BNC: Tensor) -> Tensor:
        return self.each(tokens_BNC.float()).amax(dim=1)


class Classifier(nn.Module):
    """The encoder is the timm backbone named `trunk` or, if that is `frozen`, a small neck on its tokens.

    With `feature_level`, a backbone that isn't frozen ends at that feature map, which is max-pooled.
    """

    def __init__(self, trunk: str, frozen: bool, weights: Weights | None = None, feature_level: int | None = None):
        super().__init__()
        self.description = ClassifierDescription(trunk=trunk, frozen=frozen, feature_level=feature_level)
        self.is_frozen = frozen
        self.stem: nn.Module = nn.Identity()
        self.encoder: nn.Module
        if frozen:
            self.stem = TokenExtractor(create_pooled_backbone(trunk, weights))
            self.encoder = Neck(self.stem.network.num_features)
            feature_width = NECK_WIDTH
        elif feature_level is None:
            self.encoder = create_pooled_backbone(trunk, weights)
            timm_model: Any = self.encoder[1]
            feature_width = timm_model.head_hidden_size
        else:
            self.encoder, feature_width = create_max_pooled_backbone(trunk, weights, feature_level)
        self.head = nn.Linear(feature_width, 2)

    def forward(self, images: Tensor) -> Tensor:
        """Return the (B,) probabilities of smoke for (B, 3, H, W) RGB in [0, 1]."""
        return compute_smoke_probability(self.head(self.encoder(self.stem(images))))


def compute_smoke_probability(logits_B2: Tensor) -> Tensor:
    """Return the (B,) softmax probability of the smoke class."""
    return logits_B2.softmax(dim=1)[:, 1]


def compute_classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute equation 5, the cross-entropy on the source domain."""
    return F.cross_entropy(logits.float(), labels)


class PretrainingLearner(Learner[ClassificationBatch]):
    """Trains a classifier's encoder and head on the labelled source domain."""

    def __init__(self, classifier: Classifier, learning_rate: float):
        self.learning_rate = learning_rate
        self.image_fields = () if classifier.is_frozen else ("inputs",)
        self.networks = nn.ModuleDict({"encoder": classifier.encoder, "head": classifier.head})

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        return {"classifier": torch.optim.Adam(get_trainable_parameters(self.networks), self.learning_rate)}

    def get_lr_factor(self, progress: float) -> float:
        return 0.5 ** int(progress * LR_HALVING_COUNT)

    def run_phases(self, batch: ClassificationBatch, progress: float) -> Phases:
        logits = self.networks["head"](self.networks["encoder"](batch.inputs))
        yield "classifier", {"classification": compute_classification_loss(logits, batch.labels)}
