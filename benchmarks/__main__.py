from fastbert.cli import main

COMMANDS = {
    "step": "time a whole training step beside transformers and PyTorch",
    "ops": "time each kernel beside its rivals",
    "profile": "split one step's time by part and by kernel",
    "memory": "count the bytes saved for backward, with no GPU",
    "data": "time prepare and batch making",
    "check": "test and measure a GPU in one run",
    "report": "turn result files into docs/performance.md and the README's headline",
}

if __name__ == "__main__":
    main(program="benchmarks", commands=COMMANDS)
