"""Run PyTorch's own operator samples (OpInfo) in float32 through export, and compare with eager PyTorch.

python tools/torch_samples.py [ENTRY ...] prints a line for each entry, then the totals that docs/operators.md gives.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import planish

# Whole libraries that a network rarely calls. They run as host steps.
LIBRARIES = r"(linalg|fft|special|signal|sparse|masked)\.|jiterator"
# No two runs of these agree.
UNREPEATABLE = r".*(empty|rand|dropout|rrelu|fractional)|(bernoulli|cauchy|exponential|geometric|log_normal|multinomial"
UNREPEATABLE += r"|normal|uniform|pca_lowrank|svd_lowrank|resize_|resize_as_)$"


class Call(torch.nn.Module):
    """One sample, whose tensors are inputs."""

    def __init__(self, entry, sample):
        super().__init__()
        self.function = entry.op
        self.leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.inputs = [leaf.detach() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, tensors):
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.function(*args, **kwargs)


class Calls(torch.nn.ModuleList):
    def forward(self, inputs):
        return [call(tensors) for call, tensors in zip(self, inputs)]


def outcomes(calls):
    """One word for each call, with a remark. They share an engine, unless that fails."""

    def inputs():
        return [[tensor.clone() for tensor in call.inputs] for call in calls]

    module, verdict = Calls(calls), "not exported"
    try:
        expected, program = module(inputs()), torch.export.export(module, (inputs(),))
        verdict = "refused"
        engine = planish.compile(program, tune="off", threads=1)
        results = engine(inputs())
    except Exception as error:
        if len(calls) > 1:
            return outcomes(calls[: len(calls) // 2]) + outcomes(calls[len(calls) // 2 :])
        crashed = verdict == "refused" and not isinstance(error, planish.PlanishError)
        return [("crashed" if crashed else verdict, f"{type(error).__name__}: {error}")]
    hosts = {node.split("/")[0]: step.name for step in engine.steps if step.where == "host" for node in step.nodes}
    return [judged(*pair, hosts.get(str(number))) for number, pair in enumerate(zip(results, expected))]


def judged(result, expected, host_step):
    try:
        pair = pytree.tree_leaves(result), pytree.tree_leaves(expected)
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "wrong", str(error)
    return ("host", host_step) if host_step else ("native", "")


def entries(names=()):
    for entry in op_db:
        usual = not re.match(LIBRARIES, entry.name) and not re.match(UNREPEATABLE, entry.name)
        if (entry.full_name in names if names else usual) and torch.float32 in entry.supported_dtypes("cpu"):
            yield entry


def has_dropout(entry, sample):
    """Attention with dropout is random too."""
    positional = sample.args[9] if entry.name.endswith("multi_head_attention_forward") else 0
    return sample.kwargs.get("dropout_p", positional) > 0


def run(entry, most):
    """Up to so many of its samples, evenly spread."""
    torch.manual_seed(0)
    samples = [each for each in entry.sample_inputs("cpu", torch.float32) if not has_dropout(entry, each)]
    count = min(most, len(samples))
    calls = [Call(entry, samples[i * (len(samples) - 1) // max(count - 1, 1)]) for i in range(count)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return outcomes(calls) if calls else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ENTRY")
    parser.add_argument("--most", type=int, default=6, help="the number of samples for each entry")
    options = parser.parse_args()
    torch.set_num_threads(1)
    totals, count = Counter(), 0
    for entry in entries(options.names):
        found = run(entry, options.most)
        own = Counter(word for word, _ in found)
        remarks = {word: " ".join(remark.split())[:240] for word, remark in found if remark}
        print(entry.full_name, dict(own), remarks or "", flush=True)
        totals += own
        count += own.total() > own["not exported"]
    exported = totals.total() - totals["not exported"]
    print(f"{count} entries, {exported} samples that export: {dict(totals)}")
    print(f"{totals['native'] / max(exported, 1):.1%} of these run with no host step.")
    return int(totals["wrong"] + totals["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
