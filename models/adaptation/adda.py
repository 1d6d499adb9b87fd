"""ADDA with Deep CORAL: Mao et al., section 2.3, equations 6 to 9."""

from copy import deepcopy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.functional_collectives import all_reduce

from plumeforge.models.adaptation.classifier import Classifier
from plumeforge.models.learning import DomainPair, Learner, Phases, create_gan_optimiser

DISCRIMINATOR_WIDTH = 500


def compute_discriminator_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Compute equation 6, which trains the discriminator to separate the domains."""
    return F.softplus(-source_logits.float()).mean() + F.softplus(target_logits.float()).mean()


def compute_mapping_loss(target_logits: Tensor) -> Tensor:
    """Compute equation 7, which trains the target encoder to have its features classified as the source's."""
    return F.softplus(-target_logits.float()).mean()


def compute_covariance(features_ND: Tensor) -> Tensor:
    """Return the (D, D) covariance of all workers' rows. Gradients flow back to every worker."""
    group = dist.group.WORLD
    if group is not None and group.size() > 1:
        # A differentiable all-gather: each worker fills its own shard, and zeros the others.
        row_counts = torch.zeros(group.size(), dtype=torch.long, device=features_ND.device)
        row_counts[group.rank()] = len(features_ND)
        dist.all_reduce(row_counts)
        shards = [features_ND.new_zeros(row_count, features_ND.shape[1]) for row_count in row_counts.tolist()]
        shards[group.rank()] = features_ND
        features_ND = all_reduce(torch.cat(shards), "sum", group)
    return torch.cov(features_ND.T)


def compute_coral_loss(source_ND: Tensor, target_ND: Tensor) -> Tensor:
    """Compute equation 8, the squared Frobenius distance between the domains' covariances over 4 D^2."""
    with torch.autocast(source_ND.device.type, enabled=False):
        difference = compute_covariance(source_ND.float()) - compute_covariance(target_ND.float())
        return (difference**2).sum() / (4 * source_ND.shape[1] ** 2)


def get_coral_weight(progress: float, peak: float, ramp_fraction: float) -> float:
    """Return equation 9's lambda, which rises from 0 to `peak` over the first `ramp_fraction` of training."""
    return peak * min(1.0, progress / ramp_fraction) if ramp_fraction else peak


def _create_domain_discriminator(feature_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(feature_width, DISCRIMINATOR_WIDTH),
        nn.ReLU(),
        nn.Linear(DISCRIMINATOR_WIDTH, DISCRIMINATOR_WIDTH),
        nn.ReLU(),
        nn.Linear(DISCRIMINATOR_WIDTH, 1),
    )


class AdaptationLearner(Learner[DomainPair]):
    """Trains a copy of the classifier's encoder by equation 9. Keyword arguments follow the recipe's `adaptation`.

    `accepted_encoder` holds the last state that the caller accepted. It is one of `networks`, so checkpoints keep it.
    """

    def __init__(
        self,
        classifier: Classifier,
        *,
        adversarial: bool = True,
        coral_peak: float = 1.0,
        coral_ramp: float = 1.0,
        coral_on_features: bool = False,
        target_statistics: bool = False,
        encoder_rate: float = 1e-5,
        discriminator_rate: float = 1e-4,
    ):
        self.adversarial = adversarial
        self.coral_peak = coral_peak
        self.coral_ramp = coral_ramp
        self.coral_on_features = coral_on_features
        self.target_statistics = target_statistics
        self.learning_rates = {"target_encoder": encoder_rate, "discriminator": discriminator_rate}
        self.image_fields = () if classifier.is_frozen else DomainPair._fields

        self.target_encoder = deepcopy(classifier.encoder)
        self.discriminator = _create_domain_discriminator(classifier.head.in_features)
        self.source_encoder = deepcopy(classifier.encoder).requires_grad_(False)
        self.accepted_encoder = deepcopy(classifier.encoder).requires_grad_(False)
        self.head = deepcopy(classifier.head).requires_grad_(False)
        self.networks = nn.ModuleDict(
            {
                "target_encoder": self.target_encoder,
                "discriminator": self.discriminator,
                "source_encoder": self.source_encoder,
                "accepted_encoder": self.accepted_encoder,
                "head": self.head,
            }
        )

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: create_gan_optimiser(rate, self.networks[name]) for name, rate in self.learning_rates.items()}

    def _set_training_modes(self) -> None:
        """Turn off dropout, by which the discriminator could separate the domains, and select the batch statistics."""
        self.networks.eval()
        if self.target_statistics:
            for layer in self.target_encoder.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.train()

    def run_phases(self, batch: DomainPair, progress: float) -> Phases:
        self._set_training_modes()
        # An encoder that normalises by the target's statistics can't encode the source.
        shares_encoder = bool(self.coral_peak) and not self.target_statistics
        inputs = [batch.source, batch.target] if shares_encoder else [batch.target]
        *shared_features, target_features = self.target_encoder(torch.cat(inputs)).chunk(len(inputs))
        if self.adversarial or not shares_encoder:
            source_features = self.source_encoder(batch.source)

        losses = {}
        if self.adversarial:
            features = torch.cat([source_features, target_features.detach()])
            source_logits, target_logits = self.discriminator(features).chunk(2)
            yield "discriminator", {"discriminator": compute_discriminator_loss(source_logits, target_logits)}
            losses["adversarial"] = compute_mapping_loss(self.discriminator(target_features))
        if self.coral_peak:
            domain_features = (shared_features[0] if shares_encoder else source_features, target_features)
            coral_inputs = domain_features if self.coral_on_features else map(self.head, domain_features)
            coral_weight = get_coral_weight(progress, self.coral_peak, self.coral_ramp)
            losses["coral"] = coral_weight * compute_coral_loss(*coral_inputs)
        yield "target_encoder", losses
