"""Images that come in a request, which must never name a file for the server to read."""

import base64
import functools
import io
from typing import Any

from msgspec.structs import asdict, replace

from trainctl.core.errors import DataError
from trainctl.core.wording import quoted
from trainctl.data.batch import Origin, Strings
from trainctl.data.encoders.category import names_in
from trainctl.data.encoders.image import ImageColumnEncoder, ImageEncoder
from trainctl.data.files import Received
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.data.sources.base import Reading, Source


class SentImageEncoder(ImageColumnEncoder, frozen=True, kw_only=True, tag="sent image"):
    """A cell is the content of an image's file in base64, perhaps as a data: URL."""

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:  # type: ignore[override]
        texts, images = names_in(cells, self.column, origin, source), list[str]()
        for code, text in enumerate(texts.names):
            encoded = text.partition(",")[2] if text.startswith("data:") else text
            try:
                content = base64.b64decode("".join(encoded.split()), validate=True)
            except ValueError:
                raise DataError(
                    f"{origin[texts.first_example_with(code)]}, column {quoted(self.column)} is not base64. Send the "
                    "content of the image's file: the server opens no paths or addresses."
                ) from None
            images.append(text and Received.named("its content", functools.partial(io.BytesIO, content)))
        return Strings(images, texts.codes)


def without_paths(pipeline: Pipeline) -> Pipeline:
    encoders = {
        name: SentImageEncoder(**asdict(found)) if isinstance(found, ImageColumnEncoder) else found
        for name, found in pipeline.encoders.items()
    }
    return replace(pipeline, encoders=encoders)


def as_image_column(pipeline: Pipeline) -> Pipeline:
    """For a model whose one input is an image: a table with just that column."""
    if list(pipeline.encoders) != [DEFAULT_INPUT]:
        raise DataError("The model has named inputs. Send each row as an object of arrays.")
    images = ImageEncoder.like(pipeline.encoders[DEFAULT_INPUT], "The request", has_scale=False)
    encoder = replace(SentImageEncoder(**asdict(images)), column="image")
    return replace(pipeline, reading=Reading(format="table"), encoders={DEFAULT_INPUT: encoder})
