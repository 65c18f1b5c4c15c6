"""What methods run on: language models, judges, training loops and federation. Internal; see `seatrial.llm`."""
