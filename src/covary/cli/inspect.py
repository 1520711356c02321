"""Show what a TorchScript, torch.export or ONNX file holds, without running it."""

import argparse
import json
from dataclasses import asdict

from covary.inspection.files import read_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .pt, .pt2 or .onnx file, from covary or from anywhere else")
    parser.add_argument("--all", action="store_true", help="list every constant and operation of a long graph")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument("--draw", metavar="OUT.svg", help="also draw the graph, as .svg or as Graphviz .dot")


def run(arguments: argparse.Namespace) -> None:
    report = read_file(arguments.file)
    if arguments.draw is not None:
        report.draw(arguments.draw)
    print(json.dumps(asdict(report), indent=2) if arguments.json else report.table() if arguments.all else report)
