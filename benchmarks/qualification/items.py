"""What is checked and timed on each platform, in order."""

from typing import NamedTuple

DEFAULT = "default"
STEPS = ("fused", "backward")

# By platform and kernel, in the sweep's notation. The most common come first, and the first of each
# also runs with a scale and a residual.
LAYERS = {
    "gpu": {
        DEFAULT: "L4096/4096/4c@2,bfloat16 32/1536/3d2@16,bfloat16 L1024/512/31@32,bfloat16 "
        "56:96>384@64,bfloat16",
        "stencil": "56/144/3@64,bfloat16 112/96/3s2@64,bfloat16 L4096/4096/4c@2,bfloat16 "
        "14/384/7@256,bfloat16 28/240/5@128,bfloat16 56/144/3@64 L1024/512/31@32,bfloat16 "
        "56/144/5s2@128,float16 32/1536/3d2@16,bfloat16 7/960/3@5,bfloat16 "
        "56/144/3@32,first,bfloat16 L2048/1536/4c@4,first,bfloat16 33/58/3@32,bfloat16 "
        "16x14x14/216/3@16,bfloat16 33/2048/3d12@8,bfloat16 14/512/27@32,bfloat16 "
        "28:96>192/3g96@32,bfloat16 28/96/4s2t@32,bfloat16",
        "Toeplitz": "56/128/31@32,bfloat16 28/256/29@32,first,float16",
        "matmul": "56:96>384@64,bfloat16 14:576>96@128,bfloat16 28:40>240@32 "
        "56:24>144@32,first,bfloat16",
    },
    "tpu": {
        DEFAULT: "56/144/3@32,bfloat16 L2048/1536/4c@4,bfloat16",
        "stencil": "56/144/3@32,bfloat16 112/96/3s2@32,bfloat16 14/384/7@64,bfloat16 28/240/5@32",
        "causal": "L2048/1536/4c@4,bfloat16 L4096/4096/4c@2",
        "matmul": "56:96>384@32,bfloat16 14:576>96@64",
    },
    "cpu": {
        DEFAULT: "56/144/3@4 56/144/3s2@4 L2048/1536/4c@1 14:576>96@8 56:64>64/3@2",
        "dwconv_nhwc": "28/240/5@4,bfloat16",
        "dwconv_nchw": "L2048/512/4c@1,first 28/192/3@4,first",
        "fir": "256/3/1x11@4 128/1/15@1,float64",
        "fft": "L48000/1/1025@2",
        "igemm": "28:128>128/3s2@4 16:128>64/4s2t@2 56:24>144@4,first",
        "igemm, channels-last": "30x100:1>64/4x100v@16,first",
        "winograd": "28:128>128/3@4",
    },
}
NETWORK = {
    "gpu": "mobilenet@64,bfloat16",
    "tpu": "mobilenet@64,bfloat16",
    "cpu": "mobilenet@2,float32",
}


class Item(NamedTuple):
    task: str  # "check" or "time"
    kernel: str
    case: str
    step: str


class Stage(NamedTuple):
    items: list[Item]
    is_alone: bool  # whether one process runs it. XLA times its own choices while it compiles them.


def stages(platform: str, layers: list[str]) -> list[Stage]:
    """The defaults, then the kernels' checks, a whole training step, and the kernels' times.

    Named layers replace the table and the training step.
    """
    table = {kernel: layers or words.split() for kernel, words in LAYERS[platform].items()}
    kernels = [kernel for kernel in table if kernel != DEFAULT]

    def of_layers(task: str, kernels: list[str]) -> list[Item]:
        return [
            Item(task, kernel, case, step)
            for kernel in kernels
            for case in table[kernel]
            for step in (*STEPS, "scaled")[: len(STEPS) + (case == table[kernel][0])]
        ]

    def of_the_network(task: str) -> list[Item]:
        return [Item(task, k, NETWORK[platform], "training") for k in (DEFAULT, kernels[0])]

    return [
        Stage(of_layers("check", [DEFAULT]), platform != "cpu"),
        Stage(of_layers("time", [DEFAULT]), True),
        Stage(of_layers("check", kernels), platform == "tpu"),  # A TPU serves one process.
        *(Stage(of_the_network(task), True) for task in ("check", "time") if not layers),
        Stage(of_layers("time", kernels), True),
    ]
