"""Adds a model's heads to its body. Each computes only the rows that a step asks for."""

from dataclasses import replace

from onnx_ir import Value

from llmc.format.graph import add_output, batch_input
from llmc.format.manifest import Classifier
from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.module import Module
from llmc.ops import Activation, Pool

MAX_LABELS = 1 << 16


def add_hidden(root: Module, state: Value) -> Value:
    hidden = Pool()(state, batch_input(root.tracer.graph, "hidden_rows"))
    add_output(hidden, "hidden")
    return hidden


def add_logits(root: Module, state: Value, config: Config, family: Family) -> None:
    head, table = root[family.language_head], root.tracer.table
    if table and config.flag("tie_word_embeddings"):
        origins = tuple(replace(origin, module=head.name) for origin in table.matrix.origins)
        projection = replace(table, matrix=replace(table.matrix, origins=origins))
    else:
        projection = head.projection(config.vocabulary, config.hidden, "vocabulary")
    logits = projection(Pool()(state, batch_input(root.tracer.graph, "logit_rows")))
    if family.logit_cap and (cap := config.optional_number(family.logit_cap)):
        logits = Activation("softcap", cap)(logits)
    add_output(logits, "logits")


def add_scores(root: Module, hidden: Value, config: Config, head: str) -> Classifier:
    if head == "score":
        count = config.size("num_labels", len(config.section("id2label").values) or 2, most=MAX_LABELS)
        module, bias = root["score"], False
        classifier = Classifier([], "last_unmarked", config.token_ids("pad_token_id"))
    elif head == "eos_classifier":
        count = config.size("classification_out_size", most=MAX_LABELS)
        module, bias = root["classification_head"], True
        ends = config.token_ids("eos_token_id") or config.refuse("eos_token_id", "the token that scores are read at")
        classifier = Classifier([], "last_marker", ends, append=ends[0])
    else:
        count, module, bias = 1, root["v_head"], False
        classifier = Classifier(["reward"], append=next(iter(config.token_ids("reward_token_id")), None))
    add_output(module.linear(hidden, count, "scores", bias), "scores")
    names = config.section("id2label")
    return replace(
        classifier,
        labels=classifier.labels or [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)],
        multi_label=config.get("problem_type") == "multi_label_classification",
    )
