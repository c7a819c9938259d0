"""safeserve beside its peers, in interleaved rounds with equal threads. Run it through scripts/benchmark."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch

import builtin_server
import chat_model
import decoders
import encoders
import engines
import families
import harness
import install
import rounds
import serving
import under_load

PARTS = {
    "minilm": encoders.minilm,
    "bert": encoders.bert,
    "mpnet": encoders.mpnet,
    "modernbert": families.modernbert,
    "deberta": families.deberta,
    "zero-shot": families.zero_shot,
    "first-start": families.first_start,
    "long-text": families.beside_a_long_text,
    "serving": serving.throughput,
    "start": serving.start,
    "install": install.plain,
    "builtin": builtin_server.rate,
    "burst": builtin_server.burst,
    "models": builtin_server.many_models,
    "overload": under_load.overload,
    "neighbours": under_load.neighbours,
    "workers": under_load.workers,
    "event-loop": under_load.event_loop,
    "engine": engines.starts_and_memory,
    "scaling": engines.two_threads,
    "generation": decoders.distilgpt2,
    "chat": chat_model.against_llama_cpp,
    "perplexity": chat_model.perplexity,
    "chat-start": chat_model.first_start,
}
NEED_SETFIT = (
    "serving",
    "start",
    "install",
    "builtin",
    "burst",
    "models",
    "overload",
    "neighbours",
    "workers",
    "event-loop",
    "engine",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, required=True, help="a CSV with a text column, or a text per line")
    parser.add_argument(
        "--setfit", type=lambda path: Path(path).resolve(), help=f"a folder, for {', '.join(NEED_SETFIT)}"
    )
    parser.add_argument("--only", nargs="+", choices=list(PARTS), help="default: all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw the leads in")
    options = parser.parse_args()
    parts = options.only or list(PARTS)
    if not options.setfit and set(NEED_SETFIT) & set(parts):
        parser.error(f"{', '.join(NEED_SETFIT)} need --setfit")
    torch.set_num_threads(options.threads)
    texts, leads = [row["text"] for row in harness.read_rows(options.texts)], []
    for part in parts:
        with tempfile.TemporaryDirectory() as home:
            leads += PARTS[part](options, texts, Path(home))
    rows = [[lead.work, lead.rival, lead] for lead in leads]
    rounds.print_table("Against the fastest peer that is as accurate", ["Work", "Peer", "Lead (range)"], rows)
    if options.chart:
        command = [rounds.PEERS / "python", Path(__file__).with_name("chart.py"), options.chart]
        subprocess.run(command, input=json.dumps(leads).encode(), check=True)


if __name__ == "__main__":
    main()
