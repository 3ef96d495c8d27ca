"""The EOS and the pad token of an adapter's own tokenizer, which come before the base model's."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from llmc.convert.followed import Followed
from llmc.convert.tokenizer import export_tokenizer
from llmc.convert.tokenizer_config import read_tokenizer_config
from llmc.format.manifest import Manifest
from llmc.text.tokenizer import load_tokenizer


def follow_adapter_tokens(manifest: Manifest, followed: Followed) -> Manifest:
    """Trainers set these in the model's config as well, but PEFT does not save that."""
    if followed.adapter is None:
        return manifest
    with TemporaryDirectory(prefix="llmc-") as scratch:
        if export_tokenizer(followed.adapter, Path(scratch), followed.checkpoint):
            return manifest
        tokenizer = load_tokenizer(Path(scratch))
    eos, pad = tokenizer.role_id("eos_token"), tokenizer.role_id("pad_token")
    own, base = (read_tokenizer_config(folder).special_tokens for folder in followed.folders)
    settings_file = followed.adapter / "tokenizer_config.json"

    classifier = manifest.classifier
    if eos is not None and own.get("eos_token") != base.get("eos_token"):
        followed.note(settings_file, eos_token=eos)
        manifest = replace(manifest, eos_token_ids=list(dict.fromkeys([eos, *manifest.eos_token_ids])))
        if classifier and classifier.read_at == "last_marker":
            classifier = replace(classifier, markers=[eos], append=eos)
    if pad is not None and classifier and classifier.read_at == "last_unmarked":
        followed.note(settings_file, pad_token=pad)
        classifier = replace(classifier, markers=[pad])
    return replace(manifest, classifier=classifier)
