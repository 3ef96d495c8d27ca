"""An engine with the right numbers and a wrong setting fails, at the stage that the setting belongs to."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import llmc
from llmc.golden.golden_file import read_golden
from tests.golden.support import assert_passes, verdict
from tests.support import commands
from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.tokenizers import TEMPLATE, write_json, write_tokenizer, write_word_pieces

WITH_TOOLS = "{{ tools | tojson if tools }}{{ strftime_now('%d %B') }}" + TEMPLATE


def edit(name, **changes):
    def change(folder):
        path = folder / name
        write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)

    return change


def rebuilt(folder, tmp_path, change, **options):
    change(copy := shutil.copytree(folder, tmp_path / "changed"))
    return llmc.build(copy, tmp_path / "engine", "cpu", **options)


@pytest.fixture(scope="module")
def chatting(tmp_path_factory, talking):
    folder = shutil.copytree(talking("llama"), tmp_path_factory.mktemp("chatting") / "model")
    return write_tokenizer(folder, chat_template=WITH_TOOLS)


def test_the_right_settings_pass_on_any_day(chatting, built, recorded):
    golden = recorded(chatting, "--max-tokens", 2)
    result = assert_passes(built(chatting), golden)
    assert all("14 March" in sample.decoded for sample in read_golden(golden).settings.samples[5:])
    compared = {finding["stage"]: finding["compared"] for finding in result["settings"]}
    assert compared == {"tokenizer": 5, "chat template": 4, "stop": 1, "pooling": 2} and not result["notes"]


def test_a_formatter_may_sort_a_goldens_keys(tmp_path, chatting, built, recorded):
    content = json.loads(recorded(chatting, "--max-tokens", 2).read_bytes())
    (tmp_path / "sorted.golden").write_text(json.dumps(content, indent=4, sort_keys=True))
    assert_passes(built(chatting), tmp_path / "sorted.golden")


def _forget_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("stage", "said", "change"),
    [
        ("tokenizer", "token 1 of", edit("tokenizer.json", normalizer={"type": "Lowercase"})),
        ("tokenizer", "Crème", edit("tokenizer.json", normalizer={"type": "NFC"})),
        (
            "tokenizer",
            "Two spaces",
            edit("tokenizer.json", normalizer={"type": "Strip", "strip_left": False, "strip_right": True}),
        ),
        ("tokenizer", "decodes to", edit("tokenizer.json", decoder={"type": "Fuse"})),
        ("tokenizer", "has no tokenizer", _forget_tokenizer),
        (
            "chat template",
            "token",
            edit("tokenizer_config.json", chat_template=WITH_TOOLS.replace("\n", " ")),
        ),
        (
            "chat template",
            "with tools",
            edit("tokenizer_config.json", chat_template=WITH_TOOLS.partition("}}")[2]),
        ),
        ("chat template", "is refused", edit("tokenizer_config.json", chat_template=None)),
        ("stop", "[2, 9]", edit("generation_config.json", eos_token_id=[9, 2])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_text_settings_are_named(tmp_path, chatting, recorded, stage, said, change):
    result = verdict(rebuilt(chatting, tmp_path, change), recorded(chatting, "--max-tokens", 2))
    assert result["first_bad_stage"] == stage and said in result["summary"]
    assert not any(entry["faults"] for entry in result["results"])


def test_a_pooling_must_be_the_goldens(tiny, built, recorded):
    model = tiny("t5gemma")
    assert_passes(built(model), recorded(model))
    assert_passes(built(model, pooling="first"), recorded(model, "--pooling", "first"))
    result = verdict(built(model, pooling="first", quantize="int4"), recorded(model))
    assert result["first_bad_stage"] == "pooling" and "--pooling" in result["summary"]


def test_labels_must_be_the_goldens(tmp_path, tiny, built, recorded):
    model = tiny("llama-scores")
    assert assert_passes(built(model), recorded(model))["labels"] == {"same": 4, "total": 4}
    swapped = built(model, labels=("yes", "maybe", "no"))
    assert verdict(swapped, recorded(model))["first_bad_stage"] == "labels"
    assert (
        "4 of 4 labels agree"
        in assert_passes(swapped, recorded(model, "--labels", "yes,maybe,no"))["summary"]
    )
    engine = rebuilt(model, tmp_path, edit("config.json", problem_type="multi_label_classification"))
    assert verdict(engine, recorded(model))["first_bad_stage"] == "labels"


def test_a_pair_is_checked_with_its_token_types(tmp_path, built, recorded):
    model = write_word_pieces(write_checkpoint(tmp_path / "model", CONFIGS["bert"]))
    (tmp_path / "pair.jsonl").write_text('{"query": "the fox", "document": "lazy dogs"}')
    golden = recorded(model, "--input", tmp_path / "pair.jsonl")
    assert read_golden(golden).cases[0].token_types == [0, 0, 0, 0, 1, 1, 1]
    assert_passes(built(model), golden)
    untyped = edit("tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert "other token types" in verdict(rebuilt(model, tmp_path, untyped), golden)["summary"]


def _dense(folder, seed=0):
    weight = np.random.RandomState(seed).randn(24, 128).astype(np.float32) / 8
    save_file({"linear.weight": weight}, folder / "2_Dense" / "model.safetensors")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """As sentence-transformers saves one: two poolings side by side, a Dense module and a default prompt."""
    values = CONFIGS["bert"] | {"architectures": ["BertModel"]}
    folder = write_word_pieces(write_checkpoint(tmp_path_factory.mktemp("embedder"), values))
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listing = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(modules.items())
    ]
    pooling = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": True,
        "word_embedding_dimension": 64,
    }
    dense = {
        "in_features": 128,
        "out_features": 24,
        "bias": False,
        "activation_function": "torch.nn.modules.activation.Tanh",
    }
    for path, config in {"1_Pooling": pooling, "2_Dense": dense}.items():
        (folder / path).mkdir()
        write_json(folder / path / "config.json", config)
    write_json(folder / "modules.json", listing)
    edit("config_sentence_transformers.json", prompts={"query": "the user "}, default_prompt_name="query")(
        folder
    )
    _dense(folder)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: _dense(folder, seed=1),
        edit("2_Dense/config.json", activation_function="torch.nn.modules.linear.Identity"),
        edit("config_sentence_transformers.json", default_prompt_name=None),
        edit("1_Pooling/config.json", include_prompt=False),
    ],
    ids=["weights", "activation", "prompt", "pooled prompt"],
)
def test_the_embedding_is_the_one_that_sentence_transformers_gives(
    tmp_path, embedder, built, recorded, change
):
    assert_passes(built(embedder), golden := recorded(embedder))
    assert "sentence-transformers" in read_golden(golden).versions
    assert verdict(rebuilt(embedder, tmp_path, change), golden)["first_bad_stage"] == "pooling"


@pytest.mark.filterwarnings("ignore:--pooling takes the place")
def test_a_build_passes_its_options_on_to_its_check(tmp_path, embedder, tiny):
    for model, flags in [(embedder, ["--pooling", "first"]), (tiny("llama-scores"), ["--labels", "a,b,c"])]:
        done = commands.llmc(
            "build", model, "-o", tmp_path / "engine", "--target", "cpu", "--check", "--force", *flags
        )
        assert done.status == 0 and "Passed" in done.err, done.err
