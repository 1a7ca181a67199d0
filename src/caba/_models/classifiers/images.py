"""Image classifiers, on images as files or as arrays of bytes."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import transformers
from PIL import Image
from torch import Tensor
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from caba._errors import InputError
from caba._models.blame import blaming
from caba._models.classifiers.kind import ImageClassifiers
from caba._models.classifiers.networks import ClassifierKind
from caba._models.language.sources import Source as Folder

_PIXELS_IN_A_CALL = 3 * 224 * 224 * 8


class ImageKind(ClassifierKind):
    """Each image goes through the model's own processor, as it does in a pipeline."""

    name, part, auto = ImageClassifiers.name, "image_processor", transformers.AutoModelForImageClassification
    libraries = ("numpy", "pillow", "torch", "transformers")
    batch_size = 512

    def has_processor(self, folder: Folder) -> bool:
        return (folder.folder / "preprocessor_config.json").is_file()

    def read_processor(self, folder: Folder) -> Any:
        with blaming(f"{folder.name}: its image processor cannot be loaded", "Save it beside the model."):
            return AutoImageProcessor.from_pretrained(folder.folder, trust_remote_code=False)

    def processing(self, processor: Any) -> Any:
        return processor.to_json_string()

    def batches(self, model: Any, processor: Any, inputs: Any) -> Iterator[tuple[Any, Mapping[str, Tensor]]]:
        grey = getattr(model.config, "num_channels", 3) == 1
        most = _PIXELS_IN_A_CALL * (1 if self.runner.device.type == "cpu" else 16)
        start, size = 0, 1
        while start < len(inputs):
            rows = np.arange(start, min(start + size, len(inputs)))
            images = [_pixels(inputs[n], grey=grey) for n in rows]
            arguments = processor(images, input_data_format="channels_last", return_tensors="pt")
            yield rows, arguments
            start, size = start + size, max(1, most // arguments["pixel_values"][0].numel())


def _pixels(image: Any, *, grey: bool) -> Any:
    """Height × width × channels, turned upright and in the model's colours."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8:
            raise InputError(f"Images as arrays hold bytes, from 0 to 255. These hold {image.dtype}.")
        if image.shape[2:] == (1 if grey else 3,):
            return image
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    elif isinstance(image, bytes):
        image = Image.open(io.BytesIO(image))
    elif not isinstance(image, Image.Image):
        raise InputError(
            f"An image is a file's bytes, an array or a PIL image. Found a {type(image).__name__}."
        )
    upright = load_image(image)
    return np.atleast_3d(np.array(upright.convert("L") if grey else upright))
