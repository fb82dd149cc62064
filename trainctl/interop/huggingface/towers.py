"""The two towers of a contrastive run, as the modules of one sentence-transformers model."""

import json
from typing import Any

from msgspec.structs import replace

from trainctl.interop.huggingface.head import other_nodes
from trainctl.nn.layers.l2_normalize import L2Normalize
from trainctl.pretrained.families.architecture import TextArchitecture
from trainctl.pretrained.hub import CONFIG, MODULES, SENTENCE_MODEL
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.publication import Publication
from trainctl.pretrained.sentences import MODE_FLAGS, POOLINGS, SentenceHead
from trainctl.store.model_file import StoredModel


def shared_tower(stored: StoredModel, name: str) -> SentenceHead | None:
    """If both sides are the layer `name` and then the same pooling, which may be normalised."""
    layers = {str(own.name): own for own in stored.network.layers if isinstance(own, Pretrained)}
    twins = [own for own, layer in layers.items() if name in (own, layer.share) and layer.head == layers[name].head]
    family, endings = layers[name].family, set[tuple[type, ...]]()
    for output in stored.network.output_nodes:
        side = stored.network.of_output(output)
        rest = min((other_nodes(side, twin) for twin in twins), key=len)
        endings.add(tuple(type(node.layer) for node in rest))
    if len(endings) > 1 or not isinstance(family, TextArchitecture):
        return None
    ending, head = list(endings.pop()), family.sentence
    if not layers[name].head:
        modes = tuple(mode for mode, kind in POOLINGS.items() if [kind] == ending[:1])
        ending, head = ending[1:], SentenceHead(modes) if modes else None
    if head is None or any(kind is not L2Normalize for kind in ending):
        return None
    return replace(head, steps=(*head.steps, None)) if ending and not head.gives_unit_vectors else head


def write_modules(publication: Publication, head: SentenceHead, width: int) -> None:
    """`width` is that of the trunk's steps. Dense modules keep their published folders."""
    folders = {0: "", 1: "1_Pooling"} | {
        at: own.folder if own else f"{at}_Normalize" for at, own in enumerate(head.steps, 2)
    }
    kinds = ["Transformer", "Pooling", *("Dense" if step else "Normalize" for step in head.steps)]
    publication.files = {
        file: text for file, text in publication.files.items() if file.rpartition("/")[0] in ("", *head.folders)
    }
    modules = [
        {"idx": at, "name": str(at), "path": folders[at], "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    publication.files[MODULES] = json.dumps(modules, indent=2) + "\n"
    # Every version of the library reads the flags, but they fix the order in which several vectors are joined.
    flags: dict[str, Any] = {flag: mode in head.modes for flag, mode in MODE_FLAGS.items()}
    if head.modes != tuple(mode for mode in MODE_FLAGS.values() if mode in head.modes):
        flags = {"pooling_mode": head.modes}
    publication.write(f"{folders[1]}/{CONFIG}", {"word_embedding_dimension": width} | flags)
    publication.write(SENTENCE_MODEL, publication.fields(SENTENCE_MODEL) | {"similarity_fn_name": "cosine"})
