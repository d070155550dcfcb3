"""The process that `planish exec` becomes. Its arguments are the options as JSON, "-m" or "", and the program's own."""

import json
import os
import runpy
import sys

from planish.compat.replacing import replace_onnxruntime


def main() -> None:
    _, options, flag, *sys.argv = sys.argv
    replace_onnxruntime(**json.loads(options))
    program = sys.argv[0]
    if flag:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(program)))
        runpy.run_path(program, run_name="__main__")
