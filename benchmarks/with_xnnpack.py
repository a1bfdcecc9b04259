"""The XNNPACK contender: a model of one layer in LiteRT, which packs the weights beforehand."""

import os

import ai_edge_litert
import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.check import Work
from jkernels._tune.timing import median_seconds

_ACTIVATIONS = {
    "relu": schema.ActivationFunctionType.RELU,
    "relu6": schema.ActivationFunctionType.RELU6,
}


def describe() -> dict[str, str]:
    return {"litert": ai_edge_litert.__version__}


def measure(work: Work, budget: float) -> float | None:
    """The better of one thread and all. None unless it is float32 inference in 1D or 2D."""
    layer, is_fused = work.layer, work.trial.options.get("activation") in _ACTIVATIONS
    if not (work.step == "forward" or is_fused) or work.trial.dtype != "float32" or layer.rank > 2:
        return None
    if layer.transposed:
        return None
    # Padding that LiteRT cannot express is added to x, and is not timed.
    is_same = layer.stride == 1 and layer.padding == [(n / 2, n / 2) for n in layer.reaches]
    padding = [(0, 0)] * layer.rank if is_same else [*layer.padding]
    x = np.pad(work.arrays()["x"], [(0, 0), *padding, (0, 0)])
    x = x[:, :, None] if layer.rank == 1 else x  # XNNPACK shares out the rows among its threads.
    model, times = _model(work, x.shape, is_same, is_fused), []
    for threads in {1, os.cpu_count()}:
        interpreter = Interpreter(model_content=model, num_threads=threads)
        interpreter.allocate_tensors()
        if interpreter._get_ops_details()[-1]["op_name"] != "DELEGATE":
            return None
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        work.check([interpreter.get_tensor(3).reshape(layer.batch, *layer.out_sizes, -1)])
        times.append(median_seconds(interpreter.invoke, budget))
    return min(times)


def _model(work: Work, x_shape: tuple[int, ...], is_same: bool, is_fused: bool) -> bytes:
    layer, w = work.layer, work.trial.arrays["w"]
    bias = work.trial.arrays["bias"] if is_fused else np.zeros(w.shape[-1], np.float32)
    w = np.moveaxis(w[:, None] if layer.rank == 1 else w, -1 if layer.outputs else -2, 0)
    y_shape = (layer.batch, *layer.out_sizes, *[1] * (2 - layer.rank), len(bias))
    name, kind = (
        ("CONV_2D", "Conv2D") if layer.outputs else ("DEPTHWISE_CONV_2D", "DepthwiseConv2D")
    )

    options = getattr(schema, f"{kind}OptionsT")()
    options.padding = schema.Padding.SAME if is_same else schema.Padding.VALID
    options.strideH = options.strideW = layer.stride
    options.dilationHFactor = options.dilationWFactor = layer.dilation
    options.depthMultiplier = 1
    options.fusedActivationFunction = (
        _ACTIVATIONS[work.trial.options["activation"]] if is_fused else 0
    )
    operator = schema.OperatorT(
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=getattr(schema.BuiltinOptions, f"{kind}Options"),
        builtinOptions=options,
    )
    arrays = ((x_shape, 0), (w.shape, 1), (bias.shape, 2), (y_shape, 0))
    tensors = [schema.TensorT(shape=shape, buffer=buffer) for shape, buffer in arrays]
    constants = [np.ascontiguousarray(a).view(np.uint8).ravel() for a in (w, bias)]
    code = getattr(schema.BuiltinOperator, name)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors, inputs=[0], outputs=[3], operators=[operator])],
        buffers=[schema.BufferT(data=data) for data in (None, *constants)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
