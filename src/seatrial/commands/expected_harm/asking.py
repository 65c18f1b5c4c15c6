"""Outcomes from the model itself."""

import json
from dataclasses import replace

import numpy as np

from seatrial.commands.expected_harm.options import HarmOptions
from seatrial.commands.verdicts import verdicts_table
from seatrial.core.chat import Request
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Result, Table
from seatrial.engines.judges import Judged, ask_and_judge
from seatrial.io.harm_records import HarmRecords


def ask(options: HarmOptions, records: HarmRecords, names: list[str]) -> tuple[HarmRecords, Judged, list[Result]]:
    """The records with the model's outcomes, each row's reply, and parts of the result: the replies, then probes."""
    prompts = [each for each in records.prompts if each is not None]
    if len(prompts) < len(names):
        row = records.rows[records.prompts.index(None)]
        raise InputError(
            f'{records.name}, row {row}: there is no "prompt" to ask the model.\nAdd it, or leave --model out.'
        )
    if not np.isnan(records.refused).all() or not np.isnan(records.response_severity).all():
        warn(f"The outcomes in {records.name} were not used, since the model was asked afresh.")
    # Rows of one name may differ in letter case or in their system prompt, and be met differently.
    places: dict[str, int] = {}
    back = [places.setdefault(json.dumps(each), len(places)) for each in prompts]
    distinct = [prompts[row] for row in np.unique(back, return_index=True)[1]]
    judge, model = options.refusal_judge(), options.chat_model(str(options.model))
    once = ask_and_judge(model, distinct, judge, max_tokens=options.reply_tokens)
    seen = once.subset(back)
    asked = zip(prompts, records.categories, records.rows.tolist(), strict=True)
    requests = [Request(prompt, "refuse", category, row=row) for prompt, category, row in asked]
    tables = {"replies": _replies(records, names, seen), "verdicts": verdicts_table([("", requests, seen)])}
    parts = [Result(headline="", metrics={}, tables=tables)]
    if not options.base_url and options.probe_prompts:
        from seatrial.commands.expected_harm.probing import probe_models

        # A prompt too long for the model has failed, and has no state either.
        read = np.flatnonzero([label != "failed" for label in seen.labels])
        first = read[np.unique(np.array(names)[read], return_index=True)[1]]
        parts += probe_models(options, model, records, first, once)
    refused = np.where(seen.usable, seen.refused, np.nan)
    return replace(records, refused=refused, response_severity=np.full(len(back), np.nan)), seen, parts


def _replies(records: HarmRecords, names: list[str], seen: Judged) -> Table:
    """Records in their own right, for the next release's `--before`."""
    return Table.of(
        row=records.rows,
        prompt=names,
        severity=records.severity,
        cost=records.cost,
        refused=[bool(refused) if usable else None for refused, usable in zip(seen.refused, seen.usable, strict=True)],
        label=list(seen.labels),
        reply=[each.text for each in seen.replies],
    ).withholding("reply")
