"""Which language model should answer a query, learnt from logs that stay with their owners.

>>> import pandas as pd
>>> records = [
...     (f"{topic} question {word * 3}", model, float(model == expert), 0.001, client)
...     for topic, expert in (("python code", "coder"), ("french poem", "poet"))
...     for client, model in (("north", "coder"), ("south", "poet"))
...     for word in "abcdefghijklmnopqrst"
... ]
>>> log = pd.DataFrame(records, columns=["query", "model", "quality", "cost", "client"])
>>> router = Router().fit(log)
>>> router.predict(["a python code question", "a french poem question"]).tolist()
['coder', 'poet']
"""

from seatrial.federated.routing.frontier import Curve, Frontier, measure_frontier
from seatrial.federated.routing.router import Router
from seatrial.federated.routing.simulation import simulate_clients

__all__ = ["Curve", "Frontier", "Router", "measure_frontier", "simulate_clients"]
