"""The versions of stored formats, written `seatrial.NAME/N`. docs/formats.md lists them."""

from seatrial.core.errors import InputError, clipped

# A method writes these, and the general readers of records and tables take them back.
PAIRS, EPISODE, SHAP_BACKGROUND = "seatrial.pairs/1", "seatrial.episode/1", "seatrial.shap-background/1"


def refuse_later(found: object, name: str, *known: str) -> None:
    """Refuse another version of a `known` format. Whatever else was found is for the caller to judge."""
    if not isinstance(found, str) or found in known:
        return
    if found.startswith(tuple(each.partition("/")[0] + "/" for each in known)):
        raise InputError(f"{name} has the format {clipped(found)}, of a later release.\nUpgrade seatrial.")
