"""planish beside eager PyTorch and torch.compile on an NVIDIA GPU, in float16. The weights are random.

Every runtime takes and gives tensors on the GPU. A time is that of a call, as the median of several rounds.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers
from exports import UNet
from torch import nn

import planish

MASK = "attention_mask"
ROUNDS = 7
CALLS = 20


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state


class Classifier(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_config(config)

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


def texts(batch, tokens, ragged):
    """Ragged lengths have a long tail, as those of paragraphs do. Each batch has one row without padding."""
    feeds = []
    for _ in range(4):
        lengths = (torch.rand(batch) ** 3 * tokens).long().clamp(min=8) if ragged else torch.full((batch,), tokens)
        lengths[0] = tokens
        mask = (torch.arange(tokens) < lengths[:, None]).long()
        feeds.append({"input_ids": torch.randint(1, 30000, mask.shape) * mask, MASK: mask})
    return feeds


def pictures(batch, side):
    return [{"pixel_values": torch.randn(batch, 3, side, side)} for _ in range(2)]


# Each gives a module, its feeds, and further options for planish.
WORKLOADS = {
    "bert-dense": lambda: (Bert(), texts(16, 128, ragged=False), {}),
    "bert-ragged": lambda: (Bert(), texts(32, 256, ragged=True), {"ragged": MASK}),
    "resnet50": lambda: (Classifier(transformers.ResNetConfig(num_labels=1000)), pictures(16, 224), {}),
    "vit": lambda: (Classifier(transformers.ViTConfig(num_labels=1000)), pictures(16, 224), {}),
    "unet": lambda: (UNet(), pictures(4, 512), {}),
}


def on_gpu(feed, dtype, layout=torch.contiguous_format):
    return {
        name: x.to("cuda", dtype, memory_format=layout) if x.ndim == 4 else x.to("cuda") for name, x in feed.items()
    }


def milliseconds(run, feeds):
    def one_round():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(CALLS):
            torch.compiler.cudagraph_mark_step_begin()
            run(**feeds[call % len(feeds)])
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS * 1e3

    one_round()  # compiles and captures
    return statistics.median(one_round() for _ in range(ROUNDS))


def error(got, want, feed):
    """Relative L2, at the real tokens."""
    real = feed[MASK].bool() if MASK in feed else ...
    return ((got.float() - want)[real].norm() / want[real].norm()).item()


@torch.no_grad()
def measure(name, tune):
    torch.manual_seed(0)
    module, feeds, options = WORKLOADS[name]()
    engine = planish.compile(module.eval(), samples=feeds, device="cuda", precision="f16", tune=tune, **options)
    exact = [on_gpu(feed, torch.float32) for feed in feeds]
    want = copy.deepcopy(module).to("cuda")(**exact[0])
    # PyTorch gets the layout in which cuDNN is at its best.
    eager = module.to("cuda", torch.float16, memory_format=torch.channels_last)
    halved = [on_gpu(feed, torch.float16, torch.channels_last) for feed in feeds]
    torch.compiler.reset()
    runtimes = [(eager, halved), (torch.compile(eager, mode="max-autotune"), halved), (engine, exact)]
    times = [milliseconds(run, given) for run, given in runtimes]
    errors = [error(run(**given[0]), want, exact[0]) for run, given in runtimes]
    cells = [f"{ms:.2f} ms, error {wrong:.0e}" for ms, wrong in zip(times, errors)]
    return f"| {name} | {' | '.join(cells)} | {times[1] / times[2]:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--tune", choices=["off", "quick", "full"], default="full")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| | eager | torch.compile | planish | times torch.compile's speed |\n|---|---|---|---|---|")
    for name in arguments.workloads or WORKLOADS:
        print(measure(name, arguments.tune), flush=True)


if __name__ == "__main__":
    main()
