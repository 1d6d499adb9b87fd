"""Settings of the training stages. They are separate from the stages so that reading a recipe does not need torch."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from plumeforge.cluster.settings import BatchSize, ScheduleSettings, StepCount
from plumeforge.pipelines.recipes.ranges import Fraction

MAX_CHANNEL_COUNT = 1024
MAX_BLOCK_COUNT = 100

NetworkSide = Annotated[int, Field(ge=32, le=8192, multiple_of=32)]
LearningRate = Annotated[float, Field(gt=0, le=10)]
LossWeight = Annotated[float, Field(ge=0, le=1_000_000)]


class DetectorSettings(ScheduleSettings):
    model: str = "centernet"
    """`centernet`, `yolo`, `yolov4`, `efficientdet-d1`, `rtdetr-r18`, an ultralytics `.yaml` or `.pt` file, or your
    own `module:Class`."""
    trunk: str | None = "convnext_atto.d2_in1k"
    """Backbone, by its timm name. With a tag after the dot it is pretrained. A `.yaml` or `.pt` model ignores it."""
    head_width: float = Field(default=1, ge=0.05, le=4)
    """Factor on the channels behind the backbone of `yolo`, `yolov4` and `rtdetr-r18`, and on RT-DETR's queries."""
    layout: dict[str, Any] | None = None
    """Contents of an ultralytics model YAML, or EfficientDet's level count. It is filled in, so leave it null."""
    history: bool = False
    """Compare each frame with earlier ones. It applies only to `centernet` with `generators=[composited]`."""
    input_px: tuple[NetworkSide, NetworkSide] = (640, 480)
    """Width and height of the network's input at inference, in pixels. With `history`, frames are resized to it."""
    crop_px: tuple[NetworkSide, NetworkSide] = (192, 128)
    """Width and height of a training crop in pixels."""
    steps: StepCount = 1000
    """Optimizer steps."""
    batch: BatchSize = 16
    """Crops per step, over all workers."""
    learning_rate: LearningRate = 1.5e-3
    """Peak learning rate of the neck and head."""
    trunk_rate: float = Field(default=0.2, ge=0, le=100)
    """Learning rate of a pretrained backbone, relative to `learning_rate`."""
    smoke_share: Fraction = 0.55
    """Fraction of crops that contain smoke."""
    synthetic_share: Fraction = 0.7
    """Fraction of smoke crops that are synthetic, in the `mixed` arm."""
    augmentation: float = Field(default=1.0, ge=0, le=3)
    """Strength of the scale and colour jitter; 0 turns both off."""

    def can_use_history(self, generators: Sequence[str]) -> bool:
        """Return whether `history` is set, and the model and the recipe's `generators` support it."""
        return self.history and self.model == "centernet" and list(generators) == ["composited"]


class CompressionSettings(ScheduleSettings):
    width: int = Field(default=16, ge=1, le=MAX_CHANNEL_COUNT)
    """Channels in the first layer of the widest student generator."""
    steps: StepCount = 600
    """Optimizer steps, of distillation and supernet training together."""
    batch: BatchSize = 4
    """Crops per step, over all workers."""
    learning_rate: LearningRate = 2e-3
    """Peak learning rate of the student."""
    budget_gmacs: float = Field(default=0.6, gt=0, le=100_000)
    """Maximum cost of the selected student on a 256x256 image, in billions of multiply-accumulates."""
    candidates: int = Field(default=8, ge=1, le=10_000)
    """Subnets within the budget to compare by KID."""
    images: int = Field(default=256, ge=2, le=100_000)
    """Crops per domain on which FID and KID are computed."""
    features: str = "resnet18.a1_in1k"
    """Network whose features FID and KID compare, by its timm name."""


class CycleGanSettings(ScheduleSettings):
    width: int = Field(default=16, ge=1, le=MAX_CHANNEL_COUNT)
    """Channels in the first layer of the generators and discriminators."""
    blocks: int = Field(default=3, ge=1, le=MAX_BLOCK_COUNT)
    """Residual blocks per generator."""
    residual: bool = True
    """Make a generator predict a change to its input instead of the whole image."""
    size_px: NetworkSide = 64
    """Side of a square training crop in pixels, for compression too."""
    steps: StepCount = 600
    """Optimizer steps."""
    batch: BatchSize = 4
    """Crops per domain and step, over all workers."""
    learning_rate: LearningRate = 4e-4
    """Peak learning rate of the generators and discriminators."""
    least_squares: bool = True
    """Use the least-squares adversarial loss. Mao et al. use the log loss."""
    cycle_weight: LossWeight = 10.0
    """Weight of the cycle-consistency loss."""
    identity_weight: LossWeight = 5.0
    """Weight of the identity loss."""
    pool: int = Field(default=50, ge=0, le=10_000)
    """Size of the buffer of earlier generated images that the discriminators also train on."""


class ClassifierSettings(ScheduleSettings):
    trunk: str = "vit_small_patch14_dinov2.lvd142m"
    """Backbone, by its timm name. With a tag after the dot it is pretrained."""
    frozen: bool = True
    """Freeze the backbone, and train a small neck on its cached features."""
    feature_level: int | None = Field(default=None, ge=0, le=4)
    """End a fine-tuned convolutional backbone at this feature map, and take each channel's maximum over it. 3 is a
    ResNet's stride of 16. Null keeps the backbone's own pooling, whose average dilutes a small plume. A frozen
    backbone ignores it."""
    size_px: int = Field(default=224, ge=16, le=4096)
    """Side of the network's square input in pixels."""
    steps: StepCount = 1500
    """Optimizer steps."""
    batch: BatchSize = 32
    """Tiles per step, over all workers."""
    learning_rate: LearningRate = 3e-3
    """Peak learning rate."""


class AdaptationSettings(ScheduleSettings):
    steps: StepCount = 300
    """Optimizer steps."""
    batch: Annotated[BatchSize, Field(ge=2)] = 32
    """Tiles per domain and step, over all workers."""
    encoder_rate: LearningRate = 1e-5
    """Learning rate of the target encoder."""
    discriminator_rate: LearningRate = 1e-4
    """Learning rate of ADDA's domain discriminator."""
    coral_peak: LossWeight = 1.0
    """Final weight of the CORAL loss."""
    coral_ramp: Fraction = 1.0
    """Fraction of the steps over which the CORAL weight rises to `coral_peak`."""
    coral_on_features: bool = False
    """Compute the CORAL loss on the encoder's features instead of the classifier's logits."""
    target_statistics: bool = False
    """Let a fine-tuned target encoder normalise by the target's batch statistics, and not keep the source's."""
    guard: bool = True
    """Keep the last encoder that passes the collapse check instead of the final one."""


PainterModel = Literal["mefgan", "contextual-attention", "medfe", "dmfn"]


class PainterSettings(ScheduleSettings):
    model: PainterModel = "mefgan"
    """The generator: `mefgan`, or one of its peers `contextual-attention`, `medfe` and `dmfn`."""
    veil: bool = True
    """Paint translucent smoke over the background. Huo et al. inpaint a binary hole."""
    width: int = Field(default=16, ge=2, le=MAX_CHANNEL_COUNT, multiple_of=2)
    """Channels in the first layer of the generator and discriminator."""
    blocks: tuple[Annotated[int, Field(ge=1, le=MAX_BLOCK_COUNT)], Annotated[int, Field(ge=0, le=MAX_BLOCK_COUNT)]] = (
        3,
        1,
    )
    """MEF blocks at quarter and at half resolution. With 0 at half resolution there is no skip connection either."""
    attention: bool = True
    """Use channel attention in the MEF blocks."""
    size_px: int = Field(default=64, ge=64, le=4096, multiple_of=64)
    """Side of the square window that is painted, in pixels."""
    steps: StepCount = 1200
    """Optimizer steps."""
    batch: BatchSize = 8
    """Windows per step, over all workers."""
    learning_rate: LearningRate = 1e-3
    """Peak learning rate of the generator and discriminator."""
    adversarial_weight: LossWeight = 0.02
    """Weight of the adversarial loss, relative to the pixel loss."""
    vgg: str = "vgg16.tv_in1k"
    """VGG-16 weights of the perceptual loss, by their timm name."""
    vgg_depth: int = Field(default=3, ge=1, le=5)
    """VGG stages that the perceptual loss compares."""
