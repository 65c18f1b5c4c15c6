"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "edge_count": "Pairs of columns that stay dependent when all the others are held fixed.",
    "reference_f1": "Agreement with the reference's edges: twice those shared, over the sum of both counts.",
    "strongest_weight": "The largest size of an edge's weight: a partial correlation, Cramér's V or Ising coupling.",
    "focus_weight": "The largest weight of an edge at the focus. Near 1, its neighbours together give it away.",
    "focus_separation": "How well the best single column predicts the focus on held-out rows. Near 1, it leaks it.",
    "detection_limit": "The partial correlation of a lone edge that these rows would show half the time.",
    "isolated_columns": "Columns with no edge, apart from those left out as constant or repeated.",
}
TABLES = {
    "edges": "Each edge, the best supported first. Evidence over the threshold keeps an edge.",
    "columns": "Each column's number of edges, why it was left out, if it was, and its separation of the focus.",
    "differences": "The edges that only this graph has (new), or only the reference (missing).",
}
