"""The inpainting generators by name."""

from plumeforge.models.generative.inpainting.base import InpaintingGenerator
from plumeforge.models.generative.inpainting.contextual_attention import ContextualAttentionGenerator
from plumeforge.models.generative.inpainting.dmfn import DmfnGenerator
from plumeforge.models.generative.inpainting.medfe import MedfeGenerator
from plumeforge.models.generative.inpainting.mefgan import MefGanGenerator

GENERATOR_TITLES = {
    "mefgan": "MEF-GAN",
    "contextual-attention": "Contextual Attention",
    "medfe": "MEDFE",
    "dmfn": "DMFN",
}


def build_generator(
    model: str, width: int, blocks: tuple[int, int], attention: bool, veil: bool
) -> InpaintingGenerator:
    """Build the generator `model`, at about the cost of a MEF-GAN with the other arguments."""
    match model:
        case "contextual-attention":
            return ContextualAttentionGenerator(max(width // 2, 1), veil)  # It has three encoders and two decoders.
        case "medfe":
            return MedfeGenerator(width, veil)
        case "dmfn":
            return DmfnGenerator(width, sum(blocks), veil)
        case _:
            return MefGanGenerator(width, blocks, attention, veil)
