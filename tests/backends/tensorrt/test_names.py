"""Every TensorRT name in code that cannot run without a GPU exists in the real bindings."""

import ast
from pathlib import Path

import pytest
import tensorrt_rtx

import llmc
from tests.plugins_trt.hosting import trt as tensorrt

FILES = [
    *Path(llmc.__file__).parent.glob("backends/tensorrt/*.py"),
    *Path(llmc.__file__).parent.glob("plugins_trt/*.py"),
]
# The names that the source gives TensorRT's objects.
RUNTIME = {
    "trt": None,
    "runtime": "Runtime",
    "_engine": "ICudaEngine",
    "context": "IExecutionContext",
    "types": "PluginFieldType",
}
BUILDER = {
    "builder": "Builder",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "config": "IBuilderConfig",
}
RTX_ONLY = {
    ("runner.py", "config"): "IRuntimeConfig",
    ("runner.py", "_kernels"): "IRuntimeCache",
    ("runner.py", "strategies"): "DynamicShapesKernelSpecializationStrategy",
    ("builder.py", "error"): "ParserError",
}


def uses(path):
    """Each chain of attributes on one of those objects, as the object's name and the attributes after it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            chain = ast.unparse(node).split(".")
            for index, name in enumerate(chain[:-1]):
                if all(part.isidentifier() for part in chain[index:]):
                    yield name, chain[index + 1 :]
        elif (
            isinstance(node, ast.ClassDef) and node.bases and ast.unparse(node.bases[0]).startswith("trt.")
        ):
            methods = [item.name for item in node.body if isinstance(item, ast.FunctionDef)]
            yield from (("trt", [node.bases[0].attr, method]) for method in methods)


def exists(module, kind, attributes):
    owner = getattr(module, kind) if kind else module
    for attribute in attributes:
        if not hasattr(owner, attribute):
            return False
        owner = getattr(owner, attribute)
    return True


def test_every_name_exists_in_tensorrt_rtx():
    seen = set()
    for path in FILES:
        kinds = (
            RUNTIME | BUILDER | {name: kind for (file, name), kind in RTX_ONLY.items() if file == path.name}
        )
        for name, attributes in uses(path):
            if name in kinds:
                seen.add(kinds[name])
                assert exists(tensorrt_rtx, kinds[name], attributes), (
                    f"{path.name}: {name}.{'.'.join(attributes)}"
                )
    # or a renamed variable went unchecked
    assert seen == {
        *RUNTIME.values(),
        *BUILDER.values(),
        *RTX_ONLY.values(),
    }


@pytest.mark.parametrize(
    "path", [path for path in FILES if path.name in ("runner.py", "plugin.py", "schema.py")]
)
def test_every_runtime_name_exists_in_tensorrt(path):
    used = [(name, attributes) for name, attributes in uses(path) if name in RUNTIME]
    missing = {
        attributes[0] for name, attributes in used if not exists(tensorrt, RUNTIME[name], attributes)
    }
    # which is read for TensorRT-RTX alone
    assert used and missing <= {"DynamicShapesKernelSpecializationStrategy"}


def test_the_plugin_spells_its_methods_as_tensorrt_does():
    from llmc.plugins_trt.plugin import OpPlugin

    interfaces = (tensorrt.IPluginV3, tensorrt.IPluginV3OneBuild, tensorrt.IPluginV3OneRuntime)
    theirs = {
        name for interface in interfaces for name, member in vars(interface).items() if callable(member)
    }
    ours = {name for name in vars(OpPlugin) if not name.startswith("_")}
    assert ours == {name for name in theirs if not name.startswith("_")} - {"destroy", "get_valid_tactics"}
